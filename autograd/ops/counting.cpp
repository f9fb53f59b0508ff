// Distinct values, histograms and one-hot encoding.

#include <algorithm>
#include <cmath>

#include "autograd/ops/creation.h"
#include "autograd/ops/join.h"
#include "autograd/ops/positions.h"
#include "autograd/ops/search.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

/// Whether each element differs from the one before it in its row. The first one does.
Tensor starts_of_runs(const Tensor& rows) {
  const Tensor first = ones({rows.size(0), std::min<int64_t>(rows.size(1), 1)}, {DType::boolean, rows.device()});
  return cat({first, rows.slice(1, 1) != rows.slice(1, 0, -1)}, 1);
}

/// Undoes `gather(-1, order)` for a permutation.
Tensor unsorted(const Tensor& integers, const Tensor& order) {
  return zeros_like(integers).scatter_add(-1, order, integers);
}

/// The order that sorts the columns of a matrix like words. Each round replaces pairs of rows by their joint ranks.
Tensor lexicographic_order(Tensor keys) {
  while (keys.size(0) > 1) {
    const auto [sorted, order] = keys.sort(1);
    const Tensor ranks = pad(unsorted(starts_of_runs(sorted).cumsum(1), order), {0, 0, 0, keys.size(0) % 2});
    keys = ranks.slice(0, 0, {}, 2) * (keys.size(1) + 1) + ranks.slice(0, 1, {}, 2);
  }
  return keys[0].argsort();
}

std::tuple<Tensor, Tensor, Tensor> distinct(std::string_view op, const Tensor& x, const UniqueOptions& options,
                                            bool sorts) {
  require_readable(op, x);
  const int axis = options.dim ? existing_dim(op, *options.dim, x) : 0;
  const Tensor input = options.dim ? x : x.flatten();
  const int64_t count = input.size(axis);
  const int64_t width = with_erased(input.shape(), axis).numel();
  if (width == 0) fail("{}: the slices of shape {} along dimension {} are empty", op, x.shape(), axis);

  // Each slice is a column.
  const Shape shape = input.shape();
  const int64_t before = Shape(shape.begin(), shape.begin() + axis).numel();
  const Tensor keys = input.detach().reshape({before, count, width / before}).transpose(1, 2).reshape({width, count});
  const Tensor order = sorts ? lexicographic_order(keys) : arange(count, {.device = x.device()});
  const Tensor starts = starts_of_runs(keys.index_select(1, order)).any(0);
  const Tensor firsts = true_positions(starts);

  Tensor inverse;
  if (options.return_inverse)
    inverse = unsorted(starts.cumsum(0) - 1, order).view(options.dim ? Shape{count} : x.shape());
  Tensor counts;
  if (options.return_counts) counts = firsts.diff(1, 0, {}, full({1}, count, firsts.options()));
  return {input.index_select(axis, order.index_select(0, firsts)), inverse, counts};
}

}  // namespace

Tensor Tensor::unique() const { return std::get<0>(unique({})); }
Tensor Tensor::unique_consecutive() const { return std::get<0>(unique_consecutive({})); }

std::tuple<Tensor, Tensor, Tensor> Tensor::unique(const UniqueOptions& options) const {
  return distinct("unique", *this, options, true);
}

std::tuple<Tensor, Tensor, Tensor> Tensor::unique_consecutive(const UniqueOptions& options) const {
  return distinct("unique_consecutive", *this, options, false);
}

Tensor Tensor::bincount(const Tensor& weights, int64_t minlength) const {
  if (array_of(*this, "bincount").rank() != 1 || is_floating_point(dtype()) || dtype() == DType::boolean) {
    fail("bincount: the input is {} {}; it must be a vector of integers", dtype(), shape());
  }
  if (weights.defined() && weights.shape() != shape()) {
    fail("bincount: weights {} must have the input's shape {}", weights.shape(), shape());
  }
  require_same_device("bincount", {*this, weights});
  require_non_negative("bincount", "minlength", minlength);
  require_readable("bincount", *this, "count into a fixed number of bins with histc() or index_add()");
  const Tensor bins = to(DType::i64);
  const int64_t length = std::max(minlength, numel() == 0 ? 0 : bins.max().clamp(0, INT64_MAX - 1).item<int64_t>() + 1);
  const Tensor terms = !weights.defined()              ? ones_like(bins)
                       : weights.dtype() == DType::f32 ? weights
                                                       : weights.to(DType::f64);
  check_shape("bincount", {length}, DType::f64);
  return zeros({length}, terms.options())
      .scatter_add(0, checked_index("bincount", "bincount: value", bins, length), terms);
}

Tensor Tensor::histc(int64_t bins, double min, double max) const {
  impl_of(*this, "histc");
  require_positive("histc", "bins", bins);
  if (!(std::isfinite(min) && std::isfinite(max) && min <= max)) {
    fail("histc: the range is from {} to {}; it must be finite and ascending", min, max);
  }
  const Tensor values = detach().flatten().to(is_floating_point(dtype()) ? compute_type(dtype()) : DType::f64);
  Tensor counts = zeros({bins}, {DType::i64, device()});
  if (numel() == 0) return counts.to(dtype());

  Tensor low = full({}, min, values.options());
  Tensor high = full({}, max, values.options());
  if (min == max) {
    counts = counts + checked_none("histc: without a range, every value must be finite; the violation count",
                                   values.isfinite().logical_not());
    const Tensor margin = (values.min() == values.max()).to(values.dtype());
    low = values.min() - margin;
    high = values.max() + margin;
  }
  const Tensor inside = (values >= low).logical_and(values <= high);
  const Tensor places = ((values - low) * bins / (high - low)).where(inside, 0).to(DType::i64).clamp(0, bins - 1);
  return counts.scatter_add(0, places, inside.to(DType::i64)).to(dtype());
}

Tensor one_hot(const Tensor& indices, int64_t num_classes) {
  const Tensor labels = wrap(index_array("one_hot", indices));
  if (num_classes == -1) {
    require_readable("one_hot", labels, "pass num_classes");
    if (labels.numel() == 0) fail("one_hot: indices {} have no largest element; pass num_classes", labels.shape());
    num_classes = labels.max().clamp(0, INT64_MAX - 1).item<int64_t>() + 1;
  }
  require_positive("one_hot", "num_classes", num_classes);
  const Tensor checked = checked_index("one_hot", "one_hot: index", labels, num_classes);
  return (checked.unsqueeze(-1) == arange(num_classes, labels.options())).to(DType::i64);
}

}  // namespace tessera
