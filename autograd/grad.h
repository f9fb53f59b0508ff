#pragma once

#include <optional>
#include <vector>

#include "tensor.h"

namespace tessera {

struct GradOptions {
  /// The gradient of each output. One may be undefined for an output with a single element, and then stands for 1.
  std::vector<Tensor> grad_outputs{};
  /// Keeps the saved tensors for another pass. The default is `create_graph`.
  std::optional<bool> retain_graph{};
  /// Records how the gradients are computed, so that they can be differentiated in turn.
  bool create_graph = false;
  /// Returns an undefined tensor for an input that the outputs do not depend on, instead of throwing.
  bool allow_unused = false;
};

/// Returns the gradient of `outputs` with respect to each of `inputs`, like `torch.autograd.grad`. It runs only the
/// operations between the two, changes no tensor's `grad()`, and reduces nothing across ranks. Each result is a new
/// contiguous tensor. That of a 16-bit leaf is f32.
std::vector<Tensor> grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                         const GradOptions& options = {});

}  // namespace tessera
