#include <algorithm>

#include "autograd/engine/higher_order.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

/// Replaces a size of -1 so that the shape has `numel` elements.
Shape infer_shape(std::string_view op, const Shape& from, const Shape& wanted) {
  Shape shape = wanted;
  int64_t* unknown = std::find(shape.begin(), shape.end(), -1);
  if (unknown != shape.end()) *unknown = 1;
  const bool valid = std::all_of(shape.begin(), shape.end(), [](int64_t size) { return size >= 0; });
  if (valid) check_shape(op, shape, DType::u8);
  if (valid && unknown != shape.end() && shape.numel() > 0) *unknown = from.numel() / shape.numel();
  if (!valid || shape.numel() != from.numel() || (unknown != shape.end() && *unknown == 1 && shape.numel() == 0)) {
    fail("{}: shape {} has {} elements and cannot become {}; the counts must be equal, and one size may be -1", op,
         from, from.numel(), wanted);
  }
  return shape;
}

Tensor reshaped(std::string_view op, const Tensor& x, const Shape& shape) {
  const Array& input = array_of(x);
  const auto backward = [from = input.shape()](Backward& pass) {
    if (pass.creates_graph()) return pass.set(pass.grad_tensor().reshape(from));
    pass.set(reshape(pass.grad(), from));
  };
  if (auto view = input.try_view(shape)) return record_view(op, x, *std::move(view), backward);
  return record(op, {x}, reshape(input, shape), {}, backward);
}

/// A view of some of the elements; `pick` takes it from any array of x's shape.
template <class Pick>
Tensor part_of(std::string_view op, const Tensor& x, const Pick& pick) {
  const Array& input = array_of(x);
  const Shape strides = dense_strides_like(input.shape(), input.strides());
  return record_view(op, x, pick(input), [pick, shape = input.shape(), strides](Backward& pass) {
    const auto embed = [pick, shape, strides](const Array& part) {
      Array whole = Array::empty_strided(shape, strides, part.dtype(), part.device());
      fill(whole, 0);
      copy_into(pick(whole), part);
      return whole;
    };
    if (pass.creates_graph()) return pass.set(apply_linear("slice", pass.grad_tensor(), embed, pick));
    pass.set(embed(pass.grad()));
  });
}

Shape replace_dims(const Shape& shape, int first, int last, const Shape& replacement) {
  Shape result(shape.begin(), shape.begin() + first);
  for (const int64_t size : replacement) result.push_back(size);
  for (int dim = last + 1; dim < shape.size(); ++dim) result.push_back(shape[dim]);
  return result;
}

}  // namespace

Tensor Tensor::view(const Shape& shape) const {
  const Array& input = array_of(*this, "view");
  const Shape inferred = infer_shape("view", input.shape(), shape);
  if (!input.try_view(inferred)) {
    fail("view: shape {} with strides {} cannot be viewed as {}; use reshape(), which copies when it must",
         input.shape(), input.strides(), inferred);
  }
  return reshaped("view", *this, inferred);
}

Tensor Tensor::reshape(const Shape& shape) const {
  return reshaped("reshape", *this, infer_shape("reshape", array_of(*this, "reshape").shape(), shape));
}

Tensor Tensor::flatten(int64_t start_dim, int64_t end_dim) const {
  const Shape& from = array_of(*this, "flatten").shape();
  const int first = wrap_dim("flatten", start_dim, from);
  const int last = wrap_dim("flatten", end_dim, from);
  if (first > last) fail("flatten: start {} comes after end {} in shape {}", start_dim, end_dim, from);
  if (from.empty()) return reshaped("flatten", *this, {1});
  if (first == last) return *this;
  return reshaped("flatten", *this,
                  replace_dims(from, first, last, {Shape(from.begin() + first, from.begin() + last + 1).numel()}));
}

Tensor Tensor::unflatten(int64_t dim, const Shape& sizes) const {
  const int axis = existing_dim("unflatten", dim, *this);
  return reshaped("unflatten", *this, replace_dims(shape(), axis, axis, infer_shape("unflatten", {size(axis)}, sizes)));
}

Tensor Tensor::squeeze(const Dims& dims) const {
  const Shape& from = array_of(*this, "squeeze").shape();
  const unsigned mask = dim_mask("squeeze", dims, from);
  Shape kept;
  for (int dim = 0; dim < from.size(); ++dim) {
    if (from[dim] != 1 || !has_dim(mask, dim)) kept.push_back(from[dim]);
  }
  return reshaped("squeeze", *this, kept);
}

Tensor Tensor::unsqueeze(int64_t dim) const {
  const Shape& from = array_of(*this, "unsqueeze").shape();
  return reshaped("unsqueeze", *this, with_inserted(from, wrap_new_dim("unsqueeze", dim, from), 1));
}

Tensor Tensor::transpose(int64_t dim0, int64_t dim1) const {
  const Array& input = array_of(*this, "transpose");
  const int first = wrap_dim("transpose", dim0, input.shape());
  const int second = wrap_dim("transpose", dim1, input.shape());
  return record_view("transpose", *this, input.transpose(first, second), [first, second](Backward& pass) {
    if (pass.creates_graph()) return pass.set(pass.grad_tensor().transpose(first, second));
    pass.set(pass.grad().transpose(first, second));
  });
}

Tensor Tensor::t() const {
  if (array_of(*this, "t").rank() > 2) fail("t: shape {} has more than two dimensions; use transpose()", shape());
  return transpose(0, -1);
}

Tensor Tensor::permute(const Dims& order) const {
  const Array& input = array_of(*this, "permute");
  if (order.size() != input.rank())
    fail("permute: order {} must list each dimension of shape {}", order, input.shape());
  dim_mask("permute", order, input.shape());
  Shape forward;
  Shape inverse = input.shape();
  for (const int64_t dim : order) {
    forward.push_back(wrap_dim("permute", dim, input.shape()));
    inverse[forward.back()] = forward.size() - 1;
  }
  return record_view("permute", *this, input.permute(forward), [inverse](Backward& pass) {
    if (pass.creates_graph())
      return pass.set(pass.grad_tensor().permute(std::vector<int64_t>(inverse.begin(), inverse.end())));
    pass.set(pass.grad().permute(inverse));
  });
}

Tensor Tensor::expand(const Shape& shape) const {
  const Array& input = array_of(*this, "expand");
  Shape target = shape;
  const int added = shape.size() - input.rank();
  for (int dim = std::max(added, 0); added >= 0 && dim < shape.size(); ++dim) {
    if (target[dim] == -1) target[dim] = input.size(dim - added);
  }
  check_shape("expand", target, input.dtype());
  if (!broadcasts_to(input.shape(), target)) {
    fail("expand: shape {} cannot expand to {}; only sizes of 1 can grow", input.shape(), shape);
  }
  if (target == input.shape()) return *this;
  return record_view("expand", *this, input.expand(target), [](Backward& pass) { pass.pass_on_grad(); });
}

Tensor Tensor::narrow(int64_t dim, int64_t start, int64_t length) const {
  const int axis = existing_dim("narrow", dim, *this);
  const int64_t first = start < 0 ? start + size(axis) : start;
  if (first < 0 || length < 0 || length > size(axis) - first) {
    fail("narrow: {} elements from {} do not fit dimension {} of shape {}", length, start, dim, shape());
  }
  return part_of("narrow", *this, [=](const Array& whole) { return whole.narrow(axis, first, length); });
}

Tensor Tensor::slice(int64_t dim, std::optional<int64_t> start, std::optional<int64_t> end, int64_t step) const {
  const int axis = existing_dim("slice", dim, *this);
  if (step < 1) fail("slice: the step is {}; it must be positive, and flip() reverses", step);
  const int64_t extent = size(axis);
  const auto bound = [extent](int64_t index) {
    return std::clamp<int64_t>(index < 0 ? index + extent : index, 0, extent);
  };
  const int64_t first = bound(start.value_or(0));
  const int64_t span = bound(end.value_or(extent)) - first;
  const int64_t length = span <= 0 ? 0 : (span - 1) / step + 1;
  return part_of("slice", *this, [=](const Array& whole) { return whole.narrow(axis, first, length, step); });
}

Tensor Tensor::select(int64_t dim, int64_t index) const {
  const int axis = existing_dim("select", dim, *this);
  if (index < -size(axis) || index >= size(axis)) {
    fail("select: index {} is out of range for dimension {} of shape {}", index, dim, shape());
  }
  const int64_t position = index < 0 ? index + size(axis) : index;
  return part_of("select", *this, [=](const Array& whole) { return whole.select(axis, position); });
}

Tensor Tensor::diagonal(int64_t offset, int64_t dim1, int64_t dim2) const {
  const int rows = existing_dim("diagonal", dim1, *this);
  const int columns = existing_dim("diagonal", dim2, *this);
  if (rows == columns) fail("diagonal: {} and {} name the same dimension of shape {}", dim1, dim2, shape());
  const int64_t shift = std::clamp(offset, -size(rows), size(columns));
  const int64_t top = std::max<int64_t>(-shift, 0);
  const int64_t left = std::max<int64_t>(shift, 0);
  const int64_t length = std::min(size(rows) - top, size(columns) - left);
  const auto replaced = [=](const Shape& sizes, int64_t last) {
    Shape kept = with_erased(with_erased(sizes, std::max(rows, columns)), std::min(rows, columns));
    kept.push_back(last);
    return kept;
  };
  return part_of("diagonal", *this, [=](const Array& whole) {
    const int64_t start = length == 0 ? 0 : top * whole.stride(rows) + left * whole.stride(columns);
    return whole.as_strided(replaced(whole.shape(), length),
                            replaced(whole.strides(), whole.stride(rows) + whole.stride(columns)),
                            whole.offset() + start);
  });
}

}  // namespace tessera
