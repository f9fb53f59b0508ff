#include "autograd/ops/interpolate.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include <fmt/ranges.h>

#include "autograd/ops/creation.h"
#include "autograd/ops/pooling.h"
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

/// How one spatial dimension changes.
struct Resampling {
  int64_t from;
  int64_t to;
  double ratio;  ///< Source pixels for each result.
};

/// The number of spatial dimensions that a blending mode is for, or 0 for another mode.
int blended_rank(InterpolateMode mode) {
  if (mode == InterpolateMode::bilinear || mode == InterpolateMode::bicubic) return 2;
  if (mode == InterpolateMode::trilinear) return 3;
  return mode == InterpolateMode::linear ? 1 : 0;
}

int tap_count(InterpolateMode mode) {
  if (mode == InterpolateMode::bicubic) return 4;
  return blended_rank(mode) > 0 ? 2 : 1;
}

/// Keys' kernel with a = -0.75.
double cubic_weight(double distance) {
  constexpr double a = -0.75;
  if (distance <= 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return a * (((distance - 5) * distance + 8) * distance - 4);
}

double source_position(int64_t index, const Resampling& axis, const InterpolateOptions& options) {
  const auto [from, to, ratio] = axis;
  // PyTorch picks the nearest pixel in single precision, which decides the ties.
  const auto single = static_cast<float>(ratio);
  if (options.mode == InterpolateMode::nearest) return static_cast<float>(index) * single;
  if (options.mode == InterpolateMode::nearest_exact) return (static_cast<float>(index) + 0.5F) * single;
  if (options.align_corners) return to > 1 ? static_cast<double>(index * (from - 1)) / (to - 1) : 0;
  return (index + 0.5) * ratio - 0.5;
}

std::vector<Tap> taps_for(const Resampling& axis, const InterpolateOptions& options) {
  const int count = tap_count(options.mode);
  std::vector<Tap> taps(count);
  for (int64_t index = 0; index < axis.to; ++index) {
    const double position = source_position(index, axis, options);
    int64_t pixel = static_cast<int64_t>(std::floor(position)) - (count - 1) / 2;
    for (Tap& tap : taps) {
      const double distance = std::abs(position - pixel);
      tap.indices.push_back(std::clamp<int64_t>(pixel++, 0, axis.from - 1));
      tap.weights.push_back(count == 4 ? cubic_weight(distance) : 1 - distance);
    }
  }
  return taps;
}

Tensor resample(const Tensor& x, int dim, const Resampling& axis, const InterpolateOptions& options) {
  const std::vector<Tap> taps = taps_for(axis, options);
  const Shape along = with_size(filled_shape(x.shape().size(), 1), dim, axis.to);
  Tensor sum;
  for (const Tap& tap : taps) {
    Tensor term = x.index_select(dim, from_vector(tap.indices, {axis.to}, {.device = x.device()}));
    if (taps.size() > 1) term = term * from_vector(tap.weights, along, x.options());
    sum = sum.defined() ? sum + term : term;
  }
  return sum;
}

std::vector<Resampling> resamplings(const Shape& shape, const InterpolateOptions& options) {
  const int rank = shape.size() - 2;
  const std::array given{options.size.has_value(), options.scale_factor.has_value(), !options.sizes.empty(),
                         !options.scale_factors.empty()};
  if (std::ranges::count(given, true) != 1) {
    fail("interpolate: set exactly one of size and scale_factor, or of sizes and scale_factors");
  }
  const bool scales = options.scale_factor || !options.scale_factors.empty();
  if (options.recompute_scale_factor && !scales) fail("interpolate: recompute_scale_factor needs a scale factor");

  std::vector<double> wanted =
      scales ? options.scale_factors : std::vector<double>(options.sizes.begin(), options.sizes.end());
  if (options.scale_factor) wanted.assign(rank, *options.scale_factor);
  if (const std::optional<Size2>& size = options.size) {
    wanted.assign(size->height == size->width ? rank : 2, static_cast<double>(size->height));
    wanted.back() = static_cast<double>(size->width);
  }
  if (std::ssize(wanted) != rank) {
    fail("interpolate: {} sizes or factors do not fit input {}, which has {} spatial dimensions", wanted.size(), shape,
         rank);
  }
  std::vector<double> sizes = wanted;
  for (int axis = 0; scales && axis < rank; ++axis) sizes[axis] = std::floor(shape[2 + axis] * wanted[axis]);

  std::vector<Resampling> axes;
  for (int axis = 0; axis < rank; ++axis) {
    if (!(sizes[axis] >= 1 && sizes[axis] <= largest_side)) {
      fail("interpolate: input {} would become {}; each side must be from 1 to {}", shape,
           fmt::to_string(fmt::join(sizes, " by ")), largest_side);
    }
    const int64_t from = shape[2 + axis];
    axes.push_back({from, static_cast<int64_t>(sizes[axis]),
                    scales && !options.recompute_scale_factor ? 1 / wanted[axis] : from / sizes[axis]});
  }
  return axes;
}

Tensor area_means(const Tensor& x, const std::vector<Resampling>& axes) {
  if (axes.size() == 1) return adaptive_avg_pool1d(x, axes[0].to);
  if (axes.size() == 2) return adaptive_avg_pool2d(x, {axes[0].to, axes[1].to});
  return adaptive_avg_pool3d(x, {axes[0].to, axes[1].to, axes[2].to});
}

}  // namespace

Tensor interpolate(const Tensor& x, const InterpolateOptions& options) {
  const Shape shape = floating_array("interpolate", x).shape();
  const int rank = shape.size() - 2;
  if (rank < 1 || rank > 3 || Shape(shape.begin() + 2, shape.end()).numel() == 0) {
    fail("interpolate: the input has shape {}; it must be [N, C, ...], with one to three more sizes above 0", shape);
  }
  const bool blends = blended_rank(options.mode) > 0;
  if (blends && blended_rank(options.mode) != rank) {
    fail("interpolate: the mode is for {} spatial dimensions, and input {} has {}; use linear, bilinear or trilinear",
         blended_rank(options.mode), shape, rank);
  }
  if (options.align_corners && !blends) {
    fail("interpolate: align_corners needs the mode linear, trilinear, bilinear or bicubic");
  }
  const std::vector<Resampling> axes = resamplings(shape, options);
  if (options.mode == InterpolateMode::area) return area_means(x, axes);

  // With the channels last, each index moves a run of values.
  std::vector<int64_t> channels_to_end{0};
  std::vector<int64_t> channels_back{0, rank + 1};
  for (int axis = 0; axis < rank; ++axis) {
    channels_to_end.push_back(2 + axis);
    channels_back.push_back(1 + axis);
  }
  channels_to_end.push_back(1);
  Tensor pixels = x.permute(channels_to_end).to(blends ? compute_type(x.dtype()) : x.dtype());
  for (int axis = 0; axis < rank; ++axis) pixels = resample(pixels, 1 + axis, axes[axis], options);
  return pixels.to(x.dtype()).permute(channels_back);
}

}  // namespace tessera
