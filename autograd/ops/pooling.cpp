// A maximum or a mean over a box can be taken one axis at a time. Going from the last axis to the first keeps the first
// maximum in row-major order.

#include "autograd/ops/pooling.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "autograd/ops/creation.h"
#include "autograd/ops/join.h"
#include "autograd/ops/support.h"
#include "autograd/ops/windows.h"

namespace tessera {

using namespace detail;

namespace {

template <class Size, class Options>
SlidingWindows pool_windows(std::string_view op, const Tensor& x, Size kernel, const Options& options, Size dilation) {
  const SlidingWindows windows{sides(kernel), sides(options.stride.value_or(kernel)), sides(options.padding),
                               sides(dilation), options.ceil_mode};
  require_spatial(op, x, windows.rank());
  if (x.size(-windows.rank() - 1) == 0) fail("{}: input {} has no channels", op, x.shape());
  windows.counts(op, x.shape());
  for (int axis = 0; axis < windows.rank(); ++axis) {
    if (2 * windows.padding[axis] > windows.kernel[axis]) {
      fail("{}: padding {} is more than half of kernel {}", op, windows.padding, windows.kernel);
    }
  }
  return windows;
}

void check_adaptive(std::string_view op, const Tensor& x, const Shape& size) {
  require_spatial(op, x, size.size());
  require_sides(op, "output size", size, 1);
}

/// Picks, from one size for each axis, those that a 2-D pool needs. `unit` stands in for an axis that is left alone.
using PickSides = Size2 (*)(const Shape& sizes, int64_t unit);

/// Pools the last `rank` dimensions by calls of `pool(images, pick)`.
template <class Pool>
Tensor by_planes(const Tensor& x, int rank, const Pool& pool) {
  if (rank == 1) {
    return pool(x.unsqueeze(-2), [](const Shape& sizes, int64_t unit) { return Size2(unit, sizes[0]); }).squeeze(-2);
  }
  const PickSides plane = [](const Shape& sizes, int64_t /*unit*/) { return Size2(sizes.end()[-2], sizes.back()); };
  if (rank == 2) return pool(x, plane);
  const Tensor planes = pool(x.flatten(-4, -3), plane).unflatten(-3, {x.size(-4), x.size(-3)});
  return pool(planes.flatten(-2), [](const Shape& sizes, int64_t unit) { return Size2(sizes[0], unit); })
      .unflatten(-1, last_sides(planes.shape(), 2));
}

/// Means of means are rounded only once.
template <class Pool>
Tensor mean_by_planes(std::string_view op, const Tensor& x, int rank, const Pool& pool) {
  const DType dtype = floating_array(op, x).dtype();
  return by_planes(x.to(rank == 3 ? compute_type(dtype) : dtype), rank, pool).to(dtype);
}

Tensor window_means(std::string_view op, const Tensor& x, const SlidingWindows& windows, bool count_include_pad) {
  return mean_by_planes(op, x, windows.rank(), [&](const Tensor& images, PickSides pick) {
    return avg_pool2d(images, pick(windows.kernel, 1),
                      {pick(windows.stride, 1), pick(windows.padding, 0), windows.ceil_mode, count_include_pad});
  });
}

Tensor divided_sums(std::string_view op, const Tensor& x, const SlidingWindows& windows, int64_t divisor) {
  if (divisor == 0) fail("{}: divisor_override must not be 0", op);
  const DType dtype = floating_array(op, x).dtype();
  // Once zeros fill every window, all the means have one divisor.
  const Shape counts = windows.counts(op, x.shape());
  std::vector<int64_t> amounts;
  for (int axis = 0; axis < windows.rank(); ++axis) {
    const int64_t end = (counts[axis] - 1) * windows.stride[axis] + windows.kernel[axis] - windows.padding[axis];
    amounts.insert(amounts.begin(), {windows.padding[axis], std::max<int64_t>(end - x.size(axis - windows.rank()), 0)});
  }
  const SlidingWindows whole{windows.kernel, windows.stride, filled_shape(windows.rank(), 0), windows.dilation};
  const Tensor means = window_means(op, pad(x.to(compute_type(dtype)), amounts), whole, /*count_include_pad=*/true);
  return (means * (static_cast<double>(windows.kernel.numel()) / static_cast<double>(divisor))).to(dtype);
}

/// The inputs that each window along one axis reads. A window with fewer than `width` repeats its last.
class WindowTable {
 public:
  explicit WindowTable(int64_t width) : width_(width) {}

  /// Adds the window of the positions first, first + step, ... up to `last`. It may be empty.
  void add(int64_t first, int64_t last, int64_t step) {
    is_empty_.push_back(first > last);
    for (int64_t i = 0; i < width_; ++i) positions_.push_back(first > last ? 0 : std::min(first + i * step, last));
  }

  /// Pools the dimension `dim`, which counts from the end. The indices are positions along it.
  ValuesAndIndices max(const Tensor& x, int dim) const {
    const auto count = static_cast<int64_t>(is_empty_.size());
    const Tensor table = from_vector(positions_, {count * width_}, {.device = x.device()});
    auto [values, choices] = x.index_select(dim, table).unflatten(dim, {count, width_}).max(dim);
    const Shape along = with_size(filled_shape(-dim, 1), 0, count);
    if (std::ranges::count(is_empty_, true) > 0 && is_floating_point(x.dtype())) {
      values = values.masked_fill(from_vector(is_empty_, along, {.device = x.device()}),
                                  -std::numeric_limits<double>::infinity());
    }
    const Tensor starts = arange(0, count * width_, width_, table.options()).view(along);
    return {values, table.index_select(0, (starts + choices).flatten()).view(choices.shape())};
  }

 private:
  int64_t width_;
  std::vector<int64_t> positions_;
  std::vector<bool> is_empty_;
};

ValuesAndIndices max_by_tables(const Tensor& x, const std::vector<WindowTable>& tables) {
  ValuesAndIndices found = tables.back().max(x, -1);
  int64_t inner = x.size(-1);
  for (int dim = -2; -dim <= std::ssize(tables); inner *= x.size(dim--)) {
    const auto [values, positions] = tables.end()[dim].max(found.values, dim);
    found = {values, positions * inner + found.indices.gather(dim, positions)};
  }
  return found;
}

ValuesAndIndices indexed_max(std::string_view op, const Tensor& x, const SlidingWindows& windows) {
  const Shape counts = windows.counts(op, x.shape());
  std::vector<WindowTable> tables;
  for (int axis = 0; axis < windows.rank(); ++axis) {
    const int64_t size = x.size(axis - windows.rank());
    const int64_t step = windows.dilation[axis];
    WindowTable& table = tables.emplace_back(std::min(windows.kernel[axis], size));
    for (int64_t window = 0; window < counts[axis]; ++window) {
      const int64_t start = window * windows.stride[axis] - windows.padding[axis];
      const int64_t skipped = start < 0 ? (step - 1 - start) / step : 0;
      const int64_t last = std::min(windows.kernel[axis] - 1, (size - 1 - start) / step);
      table.add(start + skipped * step, start + last * step, step);
    }
  }
  return max_by_tables(x, tables);
}

ValuesAndIndices indexed_adaptive_max(std::string_view op, const Tensor& x, const Shape& counts) {
  check_adaptive(op, x, counts);
  std::vector<WindowTable> tables;
  for (const int64_t size : last_sides(x.shape(), counts.size())) {
    const int64_t count = counts[std::ssize(tables)];
    WindowTable& table = tables.emplace_back(size / count + (size % count == 0 ? 0 : 2));
    for (int64_t window = 0; window < count; ++window)
      table.add(window * size / count, ((window + 1) * size - 1) / count, 1);
  }
  return max_by_tables(x, tables);
}

Tensor window_maxima(const Tensor& x, const SlidingWindows& windows) {
  return by_planes(x, windows.rank(), [&](const Tensor& images, PickSides pick) {
    return max_pool2d(
        images, pick(windows.kernel, 1),
        {pick(windows.stride, 1), pick(windows.padding, 0), windows.ceil_mode, pick(windows.dilation, 1)});
  });
}

/// An axis that is left alone keeps its size, whichever of the two it is.
Size2 adaptive_sides(const Tensor& images, const Shape& size, PickSides pick) {
  return {pick(size, images.size(-2)).height, pick(size, images.size(-1)).width};
}

Tensor adaptive_maxima(std::string_view op, const Tensor& x, const Shape& size) {
  floating_array(op, x);
  check_adaptive(op, x, size);
  return by_planes(x, size.size(), [&](const Tensor& images, PickSides pick) {
    return adaptive_max_pool2d(images, adaptive_sides(images, size, pick));
  });
}

Tensor adaptive_means(std::string_view op, const Tensor& x, const Shape& size) {
  check_adaptive(op, x, size);
  return mean_by_planes(op, x, size.size(), [&](const Tensor& images, PickSides pick) {
    return adaptive_avg_pool2d(images, adaptive_sides(images, size, pick));
  });
}

}  // namespace

Tensor max_pool1d(const Tensor& x, int64_t kernel_size, const MaxPoolNdOptions<int64_t>& options) {
  return window_maxima(x, pool_windows("max_pool1d", x, kernel_size, options, options.dilation));
}

Tensor max_pool3d(const Tensor& x, nn::Size3 kernel_size, const MaxPoolNdOptions<nn::Size3>& options) {
  return window_maxima(x, pool_windows("max_pool3d", x, kernel_size, options, options.dilation));
}

Tensor avg_pool1d(const Tensor& x, int64_t kernel_size, const AvgPool1dOptions& options) {
  constexpr std::string_view op = "avg_pool1d";
  return window_means(op, x, pool_windows(op, x, kernel_size, options, int64_t{1}), options.count_include_pad);
}

Tensor detail::divided_pool2d(const Tensor& x, Size2 kernel_size, const AvgPoolOptions& options) {
  constexpr std::string_view op = "avg_pool2d";
  return divided_sums(op, x, pool_windows(op, x, kernel_size, options, Size2(1)), options.divisor_override.value());
}

Tensor avg_pool3d(const Tensor& x, nn::Size3 kernel_size, const AvgPool3dOptions& options) {
  constexpr std::string_view op = "avg_pool3d";
  const SlidingWindows windows = pool_windows(op, x, kernel_size, options, nn::Size3(1));
  if (options.divisor_override) return divided_sums(op, x, windows, *options.divisor_override);
  return window_means(op, x, windows, options.count_include_pad);
}

Tensor adaptive_max_pool1d(const Tensor& x, int64_t output_size) {
  return adaptive_maxima("adaptive_max_pool1d", x, sides(output_size));
}

Tensor adaptive_max_pool3d(const Tensor& x, nn::Size3 output_size) {
  return adaptive_maxima("adaptive_max_pool3d", x, sides(output_size));
}

Tensor adaptive_avg_pool1d(const Tensor& x, int64_t output_size) {
  return adaptive_means("adaptive_avg_pool1d", x, sides(output_size));
}

Tensor adaptive_avg_pool3d(const Tensor& x, nn::Size3 output_size) {
  return adaptive_means("adaptive_avg_pool3d", x, sides(output_size));
}

ValuesAndIndices max_pool1d_with_indices(const Tensor& x, int64_t kernel_size,
                                         const MaxPoolNdOptions<int64_t>& options) {
  return indexed_max("max_pool1d", x, pool_windows("max_pool1d", x, kernel_size, options, options.dilation));
}

ValuesAndIndices max_pool2d_with_indices(const Tensor& x, Size2 kernel_size, const MaxPoolOptions& options) {
  return indexed_max("max_pool2d", x, pool_windows("max_pool2d", x, kernel_size, options, options.dilation));
}

ValuesAndIndices max_pool3d_with_indices(const Tensor& x, nn::Size3 kernel_size,
                                         const MaxPoolNdOptions<nn::Size3>& options) {
  return indexed_max("max_pool3d", x, pool_windows("max_pool3d", x, kernel_size, options, options.dilation));
}

ValuesAndIndices adaptive_max_pool1d_with_indices(const Tensor& x, int64_t output_size) {
  return indexed_adaptive_max("adaptive_max_pool1d", x, sides(output_size));
}

ValuesAndIndices adaptive_max_pool2d_with_indices(const Tensor& x, Size2 output_size) {
  return indexed_adaptive_max("adaptive_max_pool2d", x, sides(output_size));
}

ValuesAndIndices adaptive_max_pool3d_with_indices(const Tensor& x, nn::Size3 output_size) {
  return indexed_adaptive_max("adaptive_max_pool3d", x, sides(output_size));
}

}  // namespace tessera
