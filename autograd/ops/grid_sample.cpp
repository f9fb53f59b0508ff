#include "autograd/ops/grid_sample.h"

#include <vector>

#include "autograd/ops/creation.h"
#include "autograd/ops/support.h"
#include "autograd/ops/windows.h"

namespace tessera {

using namespace detail;

namespace {

/// For every sample, one of the pixels that it reads along an axis.
struct GridTap {
  Tensor pixel;  ///< i64, and 0 where it is outside.
  Tensor is_inside;
  Tensor weight;
};

/// Moves positions into the input, unless it is padded with zeros.
Tensor confined(Tensor position, int64_t size, const GridSampleOptions& options) {
  if (options.padding_mode == GridSamplePadding::zeros) return position;
  if (options.padding_mode == GridSamplePadding::reflection && size > 1) {
    const double low = options.align_corners ? 0 : -0.5;
    const int64_t span = options.align_corners ? size - 1 : size;
    const Tensor phase = remainder(abs(position - low), 2 * span);
    position = where(phase < span, phase, 2 * span - phase) + low;
  }
  // Unlike with clamp, a position on the border has no gradient.
  return where(position <= 0, 0, where(position >= size - 1, size - 1, position));
}

/// Keys' kernel with a = -0.75.
Tensor cubic_tap_weight(const Tensor& distance, bool is_near) {
  constexpr double a = -0.75;
  if (is_near) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return a * (((distance - 5) * distance + 8) * distance - 4);
}

std::vector<GridTap> grid_taps(const Tensor& coordinate, int64_t size, const GridSampleOptions& options) {
  const auto tap = [size](const Tensor& pixel, const Tensor& weight) {
    const Tensor is_inside = logical_and(pixel >= 0, pixel < size);
    return GridTap{where(is_inside, pixel.detach(), 0).to(DType::i64), is_inside, weight};
  };
  const double half = static_cast<double>(options.align_corners ? size - 1 : size) / 2;
  Tensor position = (coordinate + 1) * half - (options.align_corners ? 0 : 0.5);
  if (options.mode != GridSampleMode::bicubic) position = confined(position, size, options);
  if (options.mode == GridSampleMode::nearest) {
    // The weight is 1, and gives the grid a gradient of zeros.
    const Tensor nearest = round(position);
    return {tap(nearest, where(isfinite(nearest), nearest - nearest.detach(), 0) + 1)};
  }
  const Tensor first = floor(position.detach());
  const Tensor offset = position - first;
  if (options.mode == GridSampleMode::bilinear) return {tap(first, 1 - offset), tap(first + 1, offset)};
  std::vector<GridTap> taps;
  for (int step = -1; step <= 2; ++step) {
    const Tensor distance = step <= 0 ? offset - step : step - offset;
    taps.push_back(tap(confined(first + step, size, options), cubic_tap_weight(distance, step == 0 || step == 1)));
  }
  return taps;
}

}  // namespace

Tensor grid_sample(const Tensor& x, const Tensor& grid, const GridSampleOptions& options) {
  constexpr std::string_view op = "grid_sample";
  const int rank = floating_array(op, x).rank() - 2;
  const DType dtype = promote_types(x.dtype(), floating_array(op, grid).dtype());
  product_type(op, {x, grid});
  if ((rank != 2 && rank != 3) || grid.dim() != x.dim() || grid.size(0) != x.size(0) || grid.size(-1) != rank ||
      last_sides(x.shape(), rank).numel() == 0) {
    fail(
        "{}: input {} and grid {} must be a non-empty [N, C, H, W] and [N, h, w, 2], or [N, C, D, H, W] and "
        "[N, d, h, w, 3]",
        op, x.shape(), grid.shape());
  }
  const DType wide = compute_type(dtype);
  const Tensor pixels = x.to(wide).flatten(2).transpose(1, 2).contiguous().flatten(0, 1);
  const std::vector<Tensor> coordinates = grid.to(wide).flatten(1, -2).unbind(-1);  // Each is [N, samples].

  std::vector<GridTap> corners;
  const Tensor images = arange(x.size(0), {.device = x.device()}).unsqueeze(1);
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t size = x.size(2 + axis);
    std::vector<GridTap> refined;
    for (const GridTap& tap : grid_taps(coordinates[rank - 1 - axis], size, options)) {
      if (axis == 0) refined.push_back({images * size + tap.pixel, tap.is_inside, tap.weight});
      for (const GridTap& corner : corners) {
        refined.push_back({corner.pixel * size + tap.pixel, logical_and(corner.is_inside, tap.is_inside),
                           corner.weight * tap.weight});
      }
    }
    corners = std::move(refined);
  }

  Tensor sum;
  for (const GridTap& corner : corners) {
    const Tensor values = pixels.index_select(0, corner.pixel.flatten()).unflatten(0, corner.pixel.shape());
    const Tensor term = where(corner.is_inside.unsqueeze(2), values, 0) * corner.weight.unsqueeze(2);
    sum = sum.defined() ? sum + term : term;
  }
  return sum.to(dtype).transpose(1, 2).unflatten(2, with_erased(last_sides(grid.shape(), rank + 1), rank));
}

}  // namespace tessera
