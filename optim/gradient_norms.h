#pragma once

#include <memory>
#include <vector>

#include "autograd/parameter/shard.h"

namespace tessera::detail {

/// f64 vectors with one element per parameter.
struct GradientMeasures {
  /// Of the whole unscaled gradient, across ranks; 0 where there is none.
  Array squared_norms;
  /// What the local gradient must be multiplied by to unscale it.
  Array inverse_scales;
};

/// The gradient of the elements that this rank updates, at its sink's scale; undefined if there is none.
Array owned_gradient(const Tensor& parameter);
/// The groups that any of the parameters are distributed across, in order of appearance.
std::vector<Group*> groups_of(const std::vector<Tensor>& parameters);

/// The one device that the parameters are updated on; the CPU if there are none.
Device common_device(std::string_view op, const std::vector<Tensor>& parameters);

/// For parameters that are distributed across ranks, all ranks call this together.
GradientMeasures measure_gradients(const std::vector<Tensor>& parameters, Device device);

/// The norm of a run of the parameters, as a scalar.
Array norm_of(const Array& squared_norms);
/// min(1, limit / (norm + 1e-6))
Array clip_factor(const Array& norm, double limit);

}  // namespace tessera::detail
