#pragma once

#include <optional>
#include <vector>

#include "../tensor.h"

namespace tessera {

/// `linear` is for signals, `bilinear` and `bicubic` are for images, and `trilinear` is for volumes.
enum class InterpolateMode : uint8_t { nearest, nearest_exact, bilinear, bicubic, linear, trilinear, area };

/// Set one of `size`, `scale_factor`, `sizes` and `scale_factors`.
struct InterpolateOptions {
  std::optional<Size2> size{};  ///< A height and a width, or one number for every spatial dimension.
  std::optional<double> scale_factor{};
  InterpolateMode mode = InterpolateMode::nearest;
  bool align_corners = false;           ///< Applies to the linear and cubic modes.
  bool recompute_scale_factor = false;  ///< Uses a scale factor only to find the result's size.
  Shape sizes{};                        ///< One for each spatial dimension.
  std::vector<double> scale_factors{};  ///< One for each spatial dimension.
};

/// Resamples floating-point signals [N, C, L], images [N, C, H, W] or volumes [N, C, D, H, W], without antialiasing.
/// The result is channels-last in memory.
Tensor interpolate(const Tensor& x, const InterpolateOptions& options);

}  // namespace tessera
