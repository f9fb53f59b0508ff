#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/cuda/cudnn/cudnn_descriptor.h"
#include "core/cuda/runtime/algorithms.h"
#include "core/cuda/runtime/libraries.h"
#include "core/cuda/runtime/plan_cache.h"
#include "core/dispatch/launch.h"

namespace tessera::detail::cuda {

/// This thread's handle for the device of `work`, set to its stream.
cudnnHandle_t cudnn_handle(const Launch& work);

/// The GPU that a plan is for: that of a handle or, so that planning can be checked without one, a description.
struct CudnnTarget {
  cudnnHandle_t handle = nullptr;
  std::string properties;      ///< In cuDNN's JSON form.
  int compute_capability = 0;  ///< As in those, but without its dot: 90 for an H100.
};

/// A cuDNN graph of one operation, with its arguments. Descriptors are built only when the problem is new.
class CudnnCall {
 public:
  using Configure = std::function<void(Descriptor& operation)>;

  /// `configure` sets the attributes that are not tensors, and `settings` holds every value that it depends on.
  CudnnCall(cudnnBackendDescriptorType_t type, PlanKey settings, Configure configure);

  /// A channels-last array of rank 4, or a dense vector with one value per channel. The first sets the call's dtype.
  CudnnCall& bind(Descriptor::Attribute attribute, const Array& array);
  /// A number that is read from the host at each call.
  CudnnCall& bind(Descriptor::Attribute attribute, float value);

  bool is_vector_aligned() const;

  /// The engine configurations that cuDNN suggests and the contract allows, the most promising first. Those that
  /// must be compiled come last, unless they are about to be timed.
  std::vector<Descriptor> engines(const CudnnTarget& target, bool deterministic, bool for_tuning = false) const;
  /// The one that runs without tuning: the first whose plan can be built.
  std::optional<Descriptor> default_engine(const CudnnTarget& target, bool deterministic) const;
  /// Returns false, having done nothing, where cuDNN has no acceptable engine.
  /// A call that `is_repeatable` may be run many times, to time its engines.
  bool try_run(const Launch& work, bool is_repeatable = false);

 private:
  struct Argument {
    Descriptor::Attribute attribute;
    DType dtype;
    Shape shape;
    int64_t alignment;
    bool is_number;
    void* data;
    alignas(vector_bytes) float value;
  };

  std::optional<Descriptor> describe() const;
  /// Throws for a failure that no other engine could avoid.
  Refusal execute(const Launch& work, const Descriptor& plan);

  cudnnBackendDescriptorType_t type_;
  PlanKey key_;
  Configure configure_;
  std::vector<Argument> arguments_;
};

/// Whether cuDNN would compile this engine configuration's kernel, which takes about a second for each problem.
bool is_compiled_at_run_time(const Descriptor& config);
std::vector<cudnnBackendNumericalNote_t> numerical_notes(const Descriptor& config);
/// Whether an engine with this note would break the contract for sums, or for determinism.
bool is_ruled_out(cudnnBackendNumericalNote_t note, DType dtype, bool deterministic);

// Each is empty where cuDNN's operation differs from the contract, or is not to be trusted with the case.
std::optional<CudnnCall> pool_call(const op::Pool2d& args);
std::optional<CudnnCall> pool_call(const op::Pool2dGrad& args);
std::optional<CudnnCall> batch_norm_call(const op::BatchNorm& args);
std::optional<CudnnCall> batch_norm_call(const op::BatchNormGrad& args);

/// All three are channels-last.
CudnnCall conv_call(ConvResult result, const op::ConvGeometry& geometry, const Array& x, const Array& filter,
                    const Array& y);

}  // namespace tessera::detail::cuda
