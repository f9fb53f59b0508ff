#pragma once

#include "../tensor.h"

namespace tessera {

enum class GridSampleMode : uint8_t { bilinear, nearest, bicubic };
/// What a position outside the input reads.
enum class GridSamplePadding : uint8_t { zeros, border, reflection };

struct GridSampleOptions {
  GridSampleMode mode = GridSampleMode::bilinear;
  GridSamplePadding padding_mode = GridSamplePadding::zeros;
  bool align_corners = false;  ///< Makes -1 and 1 the centres of the corner pixels, instead of their outer edges.
};

/// Samples x [N, C, H, W] at the positions in `grid` [N, h, w, 2], and returns [N, C, h, w]. A position is (x, y), and
/// -1 to 1 spans the input. Volumes [N, C, D, H, W] take a grid [N, d, h, w, 3] of (x, y, z).
Tensor grid_sample(const Tensor& x, const Tensor& grid, const GridSampleOptions& options = {});

}  // namespace tessera
