// Writing at indices and through masks. The only kernel that writes by index adds, so an overwrite first finds which
// source element each target takes, and then gathers. That keeps every bit, in any dtype.

#include <algorithm>

#include "autograd/ops/creation.h"
#include "autograd/ops/in_place.h"
#include "autograd/ops/join.h"
#include "autograd/ops/positions.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

/// For each element of `shape`, the place along `dim` of the last position that names it, or -1 if none does.
Tensor last_writers(const Tensor& positions, int dim, const Shape& shape) {
  const auto [sorted, order] = positions.sort(dim);
  const Tensor next = cat({sorted.slice(dim, 1), full_like(sorted.narrow(dim, 0, 1), -1)}, dim);
  return zeros(shape, positions.options()).scatter_add(dim, sorted, where(sorted != next, order + 1, 0)) - 1;
}

/// For each element of `shape`, whether a position along `dim` names it.
Tensor named_elements(const Tensor& positions, int dim, const Shape& shape) {
  const TensorOptions counts{.dtype = DType::f32, .device = positions.device()};
  return zeros(shape, counts).scatter_add(dim, positions, ones({}, counts).expand(positions.shape())) > 0;
}

/// A number or a scalar tensor, in the dtype and on the device of `x`.
Tensor filler_for(std::string_view op, const Tensor& x, const TensorOrScalar& value) {
  if (value.scalar()) return full({}, *value.scalar(), x.options());
  if (array_of(value.tensor(), op).rank() != 0) {
    fail("{}: the value has shape {}; it must be a number or a scalar tensor", op, value.tensor().shape());
  }
  return value.tensor().type_as(x);
}

void require_source_like(std::string_view op, const Tensor& x, const Tensor& source) {
  if (array_of(x, op).dtype() != array_of(source, op).dtype()) {
    fail("{}: the input is {} and the source is {}; convert them to one dtype with to()", op, x.dtype(),
         source.dtype());
  }
  require_same_device(op, {x, source});
}

/// Checks an index that lists slices of `x` along `dim`, and returns that dimension.
int listed_dim(std::string_view op, const Tensor& x, int64_t dim, const Tensor& index) {
  const int axis = wrap_dim(op, dim, array_of(x, op).shape());
  if (array_of(index, op).rank() > 1) fail("{}: the index has shape {}; it must have one dimension", op, index.shape());
  require_same_device(op, {x, index});
  return axis;
}

/// The checked arguments of `index_add` or `index_copy`, with a dimension for any scalar.
struct SliceWrite {
  SliceWrite(std::string_view op, const char* subject, const Tensor& x, int64_t along, const Tensor& index,
             const Tensor& slices)
      : dim(listed_dim(op, x, along, index)), target(at_least_1d(x)) {
    require_source_like(op, x, slices);
    source = at_least_1d(slices);
    if (const Shape expected = with_size(target.shape(), dim, index.numel()); source.shape() != expected) {
      fail("{}: source {} does not fit input {} and {} indices along dimension {}; it must be {}", op, slices.shape(),
           x.shape(), index.numel(), along, expected);
    }
    positions = checked_index(op, subject, index.flatten(), target.size(dim));
  }

  Tensor index_of_elements() const { return along_dim(positions, dim, target.dim()).expand(source.shape()); }

  int dim;
  Tensor target;
  Tensor source;
  Tensor positions;
};

/// Pads with zeros so that, outside `dim`, `source` is at least as large as `shape`.
Tensor padded_to_cover(const Tensor& source, const Shape& shape, int dim) {
  std::vector<int64_t> amounts;
  for (int other = shape.size() - 1; other >= 0; --other) {
    amounts.insert(amounts.end(), {0, other == dim ? 0 : std::max<int64_t>(shape[other] - source.size(other), 0)});
  }
  return *std::max_element(amounts.begin(), amounts.end()) == 0 ? source : pad(source, amounts);
}

/// The shape to which `x` and `mask` broadcast.
Shape masked_shape(std::string_view op, const Tensor& x, const Tensor& mask) {
  require_mask(op, mask);
  require_same_device(op, {x, mask});
  return broadcast_shapes(op, array_of(x, op).shape(), mask.shape());
}

Tensor filled_where(std::string_view op, const Tensor& x, const Tensor& mask, const TensorOrScalar& value) {
  masked_shape(op, x, mask);
  return where(mask, filler_for(op, x, value), x);
}

}  // namespace

Tensor Tensor::scatter(int64_t dim, const Tensor& index, const TensorOrScalar& source) const {
  const int axis = wrap_dim("scatter", dim, array_of(*this, "scatter").shape());
  if (!source.scalar()) require_source_like("scatter", *this, source.tensor());
  require_same_device("scatter", {*this, index});
  if (array_of(index, "scatter").numel() == 0) return clone();
  const Tensor target = at_least_1d(*this);
  const Tensor given = at_least_1d(index);
  const Tensor values = source.scalar() ? given : at_least_1d(source.tensor());
  bool fits = given.dim() == target.dim() && values.dim() == target.dim();
  for (int other = 0; fits && other < target.dim(); ++other)
    fits = given.size(other) <= values.size(other) && (other == axis || given.size(other) <= target.size(other));
  if (!fits) {
    fail(
        "scatter: index {} does not fit input {} and source {}; it needs as many dimensions, and no larger ones than "
        "the source, or than the input outside dimension {}",
        index.shape(), shape(), source.scalar() ? Shape() : source.tensor().shape(), dim);
  }

  const Tensor positions = checked_index("scatter", "scatter: index", given, target.size(axis));
  if (source.scalar())
    return masked_fill(named_elements(positions, axis, target.shape()).view(shape()), *source.scalar());
  const Tensor writers = last_writers(positions, axis, target.shape());
  const Tensor written = padded_to_cover(values, target.shape(), axis).gather(axis, writers.clamp_min(0));
  return written.where(writers >= 0, target).reshape(shape());
}

Tensor Tensor::index_add(int64_t dim, const Tensor& index, const Tensor& source, Scalar alpha) const {
  const SliceWrite write("index_add", "index_add: index", *this, dim, index, source);
  const DType wide = compute_type(dtype());
  const Tensor terms =
      alpha.to<double>() == 1 ? write.source.to(wide) : write.source.to(wide) * full({}, alpha, {wide, device()});
  const Tensor base = write.target.to(wide);
  // Integers are summed in f64, which would round the large ones that are already there.
  const Tensor sums = is_floating_point(wide)
                          ? base.scatter_add(write.dim, write.index_of_elements(), terms)
                          : base + zeros_like(base).scatter_add(write.dim, write.index_of_elements(), terms);
  return sums.to(dtype()).reshape(shape());
}

Tensor Tensor::index_copy(int64_t dim, const Tensor& index, const Tensor& source) const {
  const SliceWrite write("index_copy", "index_copy: index", *this, dim, index, source);
  // Adding nothing keeps the source in the autograd graph.
  if (index.numel() == 0) return index_add(dim, index, source);
  const Tensor writers = last_writers(write.positions, 0, {write.target.size(write.dim)});
  const Tensor written = write.source.index_select(write.dim, writers.clamp_min(0));
  return written.where(along_dim(writers >= 0, write.dim, write.target.dim()), write.target).reshape(shape());
}

Tensor Tensor::index_fill(int64_t dim, const Tensor& index, const TensorOrScalar& value) const {
  const int axis = listed_dim("index_fill", *this, dim, index);
  const int64_t length = this->dim() == 0 ? 1 : size(axis);
  const Tensor positions = wrapped_index("index_fill", "index_fill: index", index.flatten(), length);
  const Tensor named = named_elements(positions, 0, {length});
  return filled_where("index_fill", *this, this->dim() == 0 ? named[0] : along_dim(named, axis, this->dim()), value);
}

Tensor Tensor::masked_fill(const Tensor& mask, const Tensor& value) const {
  return filled_where("masked_fill", *this, mask, value);
}

Tensor Tensor::masked_select(const Tensor& mask) const {
  const Shape sizes = masked_shape("masked_select", *this, mask);
  require_readable("masked_select", mask);
  return expand(sizes).flatten().index_select(0, true_positions(mask.expand(sizes)));
}

Tensor Tensor::masked_scatter(const Tensor& mask, const Tensor& source) const {
  const Shape sizes = masked_shape("masked_scatter", *this, mask);
  require_source_like("masked_scatter", *this, source);
  if (sizes.numel() == 0) return expand(sizes).clone();
  // A mask that is repeated along the last dimensions, as over an embedding, selects whole rows.
  Tensor flags = mask.expand(sizes);
  while (flags.dim() > 0 && (flags.strides().back() == 0 || flags.size(-1) == 1)) flags = flags.select(-1, 0);
  const int64_t width = sizes.numel() / flags.numel();
  const int64_t available = source.numel() / width;

  // Selected rows count from 1, and row 0 of the table stands for none.
  const Tensor table =
      cat({zeros({1, width}, options()), source.flatten().narrow(0, 0, available * width).reshape({available, width})});
  const Tensor rows =
      checked_index("masked_scatter", "masked_scatter: the source is too short, so the number of selections",
                    flags.flatten().cumsum(0), available + 1);
  return table.index_select(0, rows).view(sizes).where(mask, *this);
}

Tensor Tensor::masked_fill_(const Tensor& mask, const TensorOrScalar& value) const {
  return overwrite("masked_fill_", *this, filled_where("masked_fill_", *this, mask, value));
}

Tensor Tensor::masked_scatter_(const Tensor& mask, const Tensor& source) const {
  return overwrite("masked_scatter_", *this, masked_scatter(mask, source));
}

Tensor Tensor::scatter_(int64_t dim, const Tensor& index, const TensorOrScalar& source) const {
  return overwrite("scatter_", *this, scatter(dim, index, source));
}

Tensor Tensor::scatter_add_(int64_t dim, const Tensor& index, const Tensor& source) const {
  return overwrite("scatter_add_", *this, scatter_add(dim, index, source));
}

Tensor Tensor::index_add_(int64_t dim, const Tensor& index, const Tensor& source, Scalar alpha) const {
  return overwrite("index_add_", *this, index_add(dim, index, source, alpha));
}

Tensor Tensor::index_copy_(int64_t dim, const Tensor& index, const Tensor& source) const {
  return overwrite("index_copy_", *this, index_copy(dim, index, source));
}

Tensor Tensor::index_fill_(int64_t dim, const Tensor& index, const TensorOrScalar& value) const {
  return overwrite("index_fill_", *this, index_fill(dim, index, value));
}

}  // namespace tessera
