#pragma once

#include <optional>

#include "../tensor.h"

namespace tessera {

enum class InterpolateMode : uint8_t { nearest, nearest_exact, bilinear, bicubic };

struct InterpolateOptions {
  /// Set either `size` or `scale_factor`.
  std::optional<Size2> size{};
  std::optional<double> scale_factor{};
  InterpolateMode mode = InterpolateMode::nearest;
  bool align_corners = false;  ///< Applies to the bilinear and bicubic modes.
};

/// Resamples floating-point [N, C, H, W] images, without antialiasing. The result is channels-last in memory.
Tensor interpolate(const Tensor& x, const InterpolateOptions& options);

}  // namespace tessera
