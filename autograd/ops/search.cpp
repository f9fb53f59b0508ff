// Finding elements: those that are not 0, places in a sorted sequence, and medians.

#include "autograd/ops/search.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "autograd/ops/creation.h"
#include "autograd/ops/join.h"
#include "autograd/ops/positions.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

/// A scalar counts as a vector of one element.
std::vector<Tensor> nonzero_coordinates(std::string_view op, const Tensor& x) {
  require_readable(op, x);
  const Shape shape = at_least_1d(x).shape();
  std::vector<Tensor> coordinates(shape.size(), true_positions(x != 0));
  for (int dim = shape.size() - 1; dim > 0; --dim) {
    const Tensor flat = coordinates[dim];
    const int64_t size = std::max<int64_t>(shape[dim], 1);
    coordinates[dim] = remainder(flat, size);
    coordinates[dim - 1] = floor_divide(flat, size);
  }
  return coordinates;
}

/// Bisects the rows of `sequence`, once for each element of the rows of `values`.
Tensor bisect(const Tensor& sequence, const Tensor& values, bool right) {
  const int64_t size = sequence.size(-1);
  Tensor count = zeros(values.shape(), {.dtype = DType::i64, .device = values.device()});
  for (auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size))); step > 0; step /= 2) {
    const Tensor tried = minimum(count + step, size);
    const Tensor last = sequence.gather(-1, tried - 1);
    // Written so that a NaN value goes to the end.
    count = where(right ? last > values : last >= values, count, tried);
  }
  return count;
}

Tensor insertion_places(std::string_view op, const Tensor& sequence, const TensorOrScalar& given,
                        const SearchsortedOptions& options) {
  if (array_of(sequence, op).rank() == 0) fail("{}: the sequence is a scalar; it needs a dimension", op);
  if (!given.scalar()) impl_of(given.tensor(), op);
  require_same_device(op, {sequence, given.tensor(), options.sorter});
  const Tensor values = given.scalar()
                            ? full({}, *given.scalar(), {.dtype = given.scalar()->dtype(), .device = sequence.device()})
                            : given.tensor();
  const int last = sequence.shape().size() - 1;
  if (last > 0 &&
      (values.dim() != sequence.dim() || with_erased(values.shape(), last) != with_erased(sequence.shape(), last))) {
    fail("{}: values {} do not fit sequence {}; they may differ only in the last dimension", op, values.shape(),
         sequence.shape());
  }
  Tensor sorted = sequence.detach();
  if (options.sorter.defined()) {
    if (options.sorter.shape() != sequence.shape()) {
      fail("{}: sorter {} must have the sequence's shape {}", op, options.sorter.shape(), sequence.shape());
    }
    sorted = sorted.gather(-1, checked_index(op, "searchsorted: sorter index", options.sorter, sequence.size(-1)));
  }
  // A single value stays a scalar, so that it does not widen the sequence's dtype.
  const Tensor targets = last > 0 || values.dim() == 0 ? values : values.flatten();
  return bisect(sorted, targets, options.right).reshape(values.shape()).to(options.out_int32 ? DType::i32 : DType::i64);
}

}  // namespace

std::vector<Tensor> where(const Tensor& condition) { return nonzero_coordinates("where", condition); }

Tensor Tensor::nonzero() const { return stack(nonzero_coordinates("nonzero", *this), 1).narrow(1, 0, dim()); }

Tensor searchsorted(const Tensor& sorted_sequence, const TensorOrScalar& values, const SearchsortedOptions& options) {
  return insertion_places("searchsorted", sorted_sequence, values, options);
}

Tensor bucketize(const TensorOrScalar& x, const Tensor& boundaries, const BucketizeOptions& options) {
  if (array_of(boundaries, "bucketize").rank() != 1) {
    fail("bucketize: the boundaries have shape {}; they must have one dimension", boundaries.shape());
  }
  return insertion_places("bucketize", boundaries, x, {.out_int32 = options.out_int32, .right = options.right});
}

ValuesAndIndices Tensor::median(int64_t dim, bool keepdim) const {
  const int axis = wrap_dim("median", dim, array_of(*this, "median").shape());
  if (this->dim() == 0) return unsqueeze(0).median(0);
  if (size(axis) == 0) fail("median: dimension {} of shape {} is empty", dim, shape());
  const Tensor values = detach();
  const Tensor middle = values.topk((size(axis) + 1) / 2, axis, false).indices.slice(axis, -1);
  const auto [has_nan, first_nan] = values.isnan().max(axis, true);
  const Tensor indices = first_nan.where(has_nan, middle);
  const Tensor medians = gather(axis, indices);
  if (keepdim) return {medians, indices};
  return {medians.squeeze(axis), indices.squeeze(axis)};
}

Tensor Tensor::median() const {
  if (array_of(*this, "median").numel() == 0) {
    if (!is_floating_point(dtype())) fail("median: this {} tensor of shape {} has no elements", dtype(), shape());
    return sum() * std::numeric_limits<double>::quiet_NaN();
  }
  Tensor middle = detach().flatten().median(0).values;
  if (!tracks(*this)) return middle;
  // Elements that equal the median share its gradient, as those that equal a maximum do.
  const Tensor side = tessera::where(middle < 0, -1, 1);
  return (*this * side).where(eq(middle).logical_or(isnan()), -1).max() * side;
}

}  // namespace tessera
