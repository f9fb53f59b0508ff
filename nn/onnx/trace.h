#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "autograd/tensor.h"
#include "core/ops/operation.h"
#include "nn/onnx/memory.h"

namespace tessera::detail::onnx {

/// A launch that computes with the inputs' values. Copies are left out, as a batch of one needs fewer of them.
struct TracedStep {
  std::string name;
  std::string module;
  std::vector<Attribute> attributes;
};

/// One call of a model.
struct Trace {
  int64_t batch = 0;
  Graph graph;
  std::vector<TracedStep> steps;
  std::set<int64_t> sizes;   ///< Of every dimension of every operand.
  size_t largest_bytes = 0;  ///< Of the storages that depend on the inputs.
};

/// Calls a model while observing its launches, which costs other code nothing. It throws Refusal if the model lets the
/// inputs' values reach the host, changes or keeps state, draws random numbers, or has an operation that ONNX lacks.
class Tracer {
 public:
  Tracer(TensorFunction forward, NamedArrays state) : forward_(std::move(forward)), state_(std::move(state)) {}

  /// Runs every launch. Call this first: it fills the model's caches, and shows that `rehearse` is safe.
  Trace run(const std::vector<Tensor>& inputs);
  /// Skips the launches that depend on the inputs' values, so a large batch takes no time.
  Trace rehearse(const std::vector<Tensor>& inputs);

 private:
  Trace call(const std::vector<Tensor>& inputs, bool computes);

  TensorFunction forward_;
  NamedArrays state_;
  std::set<uint64_t> from_inputs_;  ///< The generations of the storages that depend on any call's inputs.
};

}  // namespace tessera::detail::onnx
