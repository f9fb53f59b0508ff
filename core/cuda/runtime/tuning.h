#pragma once

#include <functional>
#include <string>

#include "core/cuda/runtime/plan_cache.h"
#include "core/dispatch/launch.h"
#include "core/graph/fusions/matmul_activation.h"
#include "core/graph/fusions/matmul_and_sums.h"
#include "core/graph/fusions/matmul_gelu_grad.h"
#include "core/ops/ops.h"

// core/dispatch/tuner.h, for this backend. All of it is for the current device.
namespace tessera::detail::cuda {

/// The fastest of `count` ways to do the job that `key` describes. `run` returns false for one that cannot do it.
size_t fastest_kernel(const Launch& work, const std::string& libraries, const PlanKey& key, size_t count,
                      const std::function<bool(size_t candidate)>& run);

/// Keeps the stream of `work` busy for at least this long.
void delay_stream(const Launch& work, double seconds);

// The attributes that a verdict depends on.
inline PlanKey settings_of(const op::ConvGeometry& how) {
  return PlanKey().add(how.stride, how.padding, how.dilation, how.groups);
}
inline PlanKey settings_of(const op::PoolGeometry& how) {
  return PlanKey().add(how.kind, how.adaptive, how.kernel, how.stride, how.padding, how.count_include_pad);
}
inline PlanKey settings_of(const op::BatchNorm& args) { return PlanKey().add(args.training); }
inline PlanKey settings_of(const op::BatchNormGrad& /*args*/) { return {}; }
inline PlanKey settings_of(const op::MatmulActivation& args) { return PlanKey().add(args.activation); }
inline PlanKey settings_of(const op::MatmulGeluGrad& /*args*/) { return {}; }
inline PlanKey settings_of(const op::MatmulAndSums& how) { return PlanKey().add(how.product.accumulate); }
template <Operation T>
auto settings_of(const T& how) -> decltype(settings_of(how.geometry)) {
  return settings_of(how.geometry);
}

/// One way to run a launch. It must take its operands from the launch that it is given.
using Way = std::function<bool(const Launch&)>;
/// Whether tuning is on and finds `other` faster than `usual` for launches like this one. They are timed on outputs of
/// their own, which must be dense, so a trial leaves running statistics and accumulated gradients alone.
bool is_faster(const Way& other, const Way& usual, const Launch& work, PlanKey settings);

}  // namespace tessera::detail::cuda
