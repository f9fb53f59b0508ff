#include "autograd/ops/interpolate.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "autograd/ops/creation.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

constexpr double largest_side = 1 << 30;

/// For each result along one axis, one of the source pixels that it reads.
struct Tap {
  std::vector<int64_t> indices;
  std::vector<double> weights;
};

int tap_count(InterpolateMode mode) {
  if (mode == InterpolateMode::bicubic) return 4;
  return mode == InterpolateMode::bilinear ? 2 : 1;
}

/// Keys' kernel with a = -0.75.
double cubic_weight(double distance) {
  constexpr double a = -0.75;
  if (distance <= 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return a * (((distance - 5) * distance + 8) * distance - 4);
}

double source_position(int64_t index, int64_t from, int64_t to, const InterpolateOptions& options) {
  const double ratio = options.scale_factor ? 1 / *options.scale_factor : static_cast<double>(from) / to;
  // PyTorch picks the nearest pixel in single precision, which decides the ties.
  const auto single = static_cast<float>(ratio);
  if (options.mode == InterpolateMode::nearest) return static_cast<float>(index) * single;
  if (options.mode == InterpolateMode::nearest_exact) return (static_cast<float>(index) + 0.5F) * single;
  if (options.align_corners) return to > 1 ? static_cast<double>(index * (from - 1)) / (to - 1) : 0;
  return (index + 0.5) * ratio - 0.5;
}

std::vector<Tap> taps_for(int64_t from, int64_t to, const InterpolateOptions& options) {
  const int count = tap_count(options.mode);
  std::vector<Tap> taps(count);
  for (int64_t index = 0; index < to; ++index) {
    const double position = source_position(index, from, to, options);
    int64_t pixel = static_cast<int64_t>(std::floor(position)) - (count - 1) / 2;
    for (Tap& tap : taps) {
      const double distance = std::abs(position - pixel);
      tap.indices.push_back(std::clamp<int64_t>(pixel++, 0, from - 1));
      tap.weights.push_back(count == 4 ? cubic_weight(distance) : 1 - distance);
    }
  }
  return taps;
}

/// Of [N, H, W, C], along dimension 1 or 2.
Tensor resample(const Tensor& x, int dim, int64_t size, const InterpolateOptions& options) {
  const std::vector<Tap> taps = taps_for(x.size(dim), size, options);
  Tensor sum;
  for (const Tap& tap : taps) {
    Tensor term = x.index_select(dim, from_vector(tap.indices, {size}, {.device = x.device()}));
    if (taps.size() > 1) term = term * from_vector(tap.weights, with_size({1, 1, 1, 1}, dim, size), x.options());
    sum = sum.defined() ? sum + term : term;
  }
  return sum;
}

Size2 result_size(const Shape& shape, const InterpolateOptions& options) {
  if (options.size.has_value() == options.scale_factor.has_value()) {
    fail("interpolate: set exactly one of size and scale_factor");
  }
  const double height = options.size ? options.size->height : std::floor(shape[2] * *options.scale_factor);
  const double width = options.size ? options.size->width : std::floor(shape[3] * *options.scale_factor);
  if (!(std::min(height, width) >= 1 && std::max(height, width) <= largest_side)) {
    fail("interpolate: input {} would become {} by {}; each side must be from 1 to {}", shape, height, width,
         largest_side);
  }
  return {static_cast<int64_t>(height), static_cast<int64_t>(width)};
}

}  // namespace

Tensor interpolate(const Tensor& x, const InterpolateOptions& options) {
  const Shape shape = floating_array("interpolate", x).shape();
  if (shape.size() != 4 || shape[2] == 0 || shape[3] == 0) {
    fail("interpolate: the input has shape {}; it must be [N, C, H, W], with H and W above 0", shape);
  }
  const bool blends = tap_count(options.mode) > 1;
  if (options.align_corners && !blends) fail("interpolate: align_corners needs the mode bilinear or bicubic");
  const Size2 size = result_size(shape, options);
  const Tensor pixels = x.permute({0, 2, 3, 1}).to(blends ? compute_type(x.dtype()) : x.dtype());
  return resample(resample(pixels, 1, size.height, options), 2, size.width, options)
      .to(x.dtype())
      .permute({0, 3, 1, 2});
}

}  // namespace tessera
