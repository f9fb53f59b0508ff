#include "autograd/ops/creation.h"
#include "autograd/ops/linear.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

/// The part of `source` that `index` covers in the dimensions other than `dim`.
Array covered(Array source, const Array& index, int dim) {
  for (int other = 0; other < source.rank(); ++other) {
    if (other != dim) source = source.narrow(other, 0, index.size(other));
  }
  return source;
}

/// The transpose of `gathered`, in operations that can be differentiated.
Tensor scattered(const Tensor& grad, const Shape& shape, int dim, const Array& index, std::optional<int64_t> frozen) {
  const Tensor terms = grad.to(compute_type(grad.dtype()));
  Tensor sums = zeros(shape, terms.options()).scatter_add(dim, wrap(index), terms);
  if (frozen) sums.select(dim, *frozen).zero_();
  return sums;
}

/// `subject` is a literal "op: index". Along `dim`, the slice `frozen` gets no gradient.
Tensor gathered(std::string_view op, const char* subject, const Tensor& x, int dim, const Array& index,
                std::optional<int64_t> frozen = {}) {
  const Array& source = array_of(x);
  Array out = Array::empty(index.shape(), source.dtype(), source.device());
  if (out.numel() > 0) {
    if (source.size(dim) == 0) fail("{}: dimension {} of shape {} has nothing to pick", op, dim, source.shape());
    launch(
        op::Gather{.dim = dim, .subject = subject, .source = covered(source, index, dim), .index = index, .out = out});
  }
  enum class Input : uint8_t { x };
  enum class Saved : uint8_t { index };
  return record(op, {x}, std::move(out), {index}, [dim, subject, frozen, shape = source.shape()](Backward& pass) {
    if (pass.defer({Input::x}, {Saved::index})) return;
    const Array& grad = pass.grad();
    const Array picked = pass.saved(Saved::index);
    if (pass.creates_graph()) return pass.set(scattered(pass.grad_tensor(), shape, dim, picked, frozen));
    const auto own = frozen ? std::nullopt : pass.destination(Input::x);
    Array sums = own ? own->grad : Array::empty(shape, compute_type(grad.dtype()), grad.device());
    if (!own || !own->accumulate) fill(sums, 0);
    if (grad.numel() > 0) {
      launch(op::ScatterAdd{
          .dim = dim, .subject = subject, .source = grad, .index = picked, .out = covered(sums, picked, dim)});
    }
    if (frozen) fill(sums.select(dim, *frozen), 0);
    if (!own) pass.set(Input::x, std::move(sums));
  });
}

/// A list of indices as a Gather index that picks whole slices.
Array slice_index(const Array& list, const Shape& source, int dim) {
  const Array flat = reshape(list, {list.numel()});
  return flat.as_strided(with_size(source, dim, flat.numel()),
                         with_size(filled_shape(source.size(), 0), dim, flat.stride(0)), flat.offset());
}

}  // namespace

Tensor Tensor::gather(int64_t dim, const Tensor& index) const {
  const Array positions = index_array("gather", index);
  const int axis = wrap_dim("gather", dim, array_of(*this, "gather").shape());
  require_same_device("gather", {*this, index});
  if (this->dim() == 0 || index.dim() == 0)
    return at_least_1d(*this).gather(0, at_least_1d(index)).reshape(index.shape());
  bool fits = positions.rank() == this->dim();
  for (int other = 0; fits && other < positions.rank(); ++other)
    fits = other == axis || positions.size(other) <= size(other);
  if (!fits) {
    fail("gather: index {} does not fit input {}; it needs as many dimensions, and no larger ones outside dimension {}",
         index.shape(), shape(), dim);
  }
  return gathered("gather", "gather: index", *this, axis, positions);
}

Tensor Tensor::index_select(int64_t dim, const Tensor& index) const {
  const Array list = index_array("index_select", index);
  const int axis = wrap_dim("index_select", dim, array_of(*this, "index_select").shape());
  require_same_device("index_select", {*this, index});
  if (list.rank() > 1) fail("index_select: the index has shape {}; it must have one dimension", list.shape());
  if (this->dim() == 0) {
    if (list.numel() != 1) fail("index_select: the index has shape {}; a scalar takes exactly one", list.shape());
    return unsqueeze(0).index_select(0, index).squeeze(0);
  }
  return gathered("index_select", "index_select: index", *this, axis, slice_index(list, shape(), axis));
}

Tensor Tensor::scatter_add(int64_t dim, const Tensor& index, const Tensor& source) const {
  constexpr const char* subject = "scatter_add: index";
  const Array positions = index_array("scatter_add", index);
  const int axis = wrap_dim("scatter_add", dim, array_of(*this, "scatter_add").shape());
  if (array_of(source, "scatter_add").dtype() != dtype()) {
    fail("scatter_add: the input is {} and the source is {}; convert them to one dtype with to()", dtype(),
         source.dtype());
  }
  require_same_device("scatter_add", {*this, index, source});
  if (this->dim() == 0) return unsqueeze(0).scatter_add(0, at_least_1d(index), at_least_1d(source)).squeeze(0);
  bool fits = index.dim() == this->dim() && source.dim() == this->dim();
  for (int other = 0; fits && other < this->dim(); ++other)
    fits = index.size(other) <= source.size(other) && (other == axis || index.size(other) <= size(other));
  if (!fits) {
    fail(
        "scatter_add: index {} does not fit input {} and source {}; it needs as many dimensions, and no larger ones "
        "than the source, or than the input outside dimension {}",
        index.shape(), shape(), source.shape(), dim);
  }
  if (size(axis) == 0 && index.numel() > 0) fail("scatter_add: dimension {} of shape {} is empty", dim, shape());

  Tensor added = source;
  for (int other = 0; other < this->dim(); ++other) added = added.narrow(other, 0, index.size(other));
  // The kernel adds floating values. f64 counts exactly up to 2^53.
  const DType wide = is_floating_point(dtype()) ? compute_type(dtype()) : DType::f64;
  const Array sums = Array::empty(shape(), wide, device());
  copy_into(sums, array_of(*this));
  if (index.numel() > 0) {
    launch(op::ScatterAdd{.dim = axis,
                          .subject = subject,
                          .source = cast(array_of(added), wide),
                          .index = positions,
                          .out = covered(sums, positions, axis)});
  }
  enum class Input : uint8_t { self, added };
  return record("scatter_add", {*this, added}, cast(sums, dtype()), {positions}, [axis](Backward& pass) {
    const Array& grad = pass.grad();
    const Array picked = pass.saved();
    if (pass.needs(Input::added) && pass.creates_graph()) {
      pass.set(Input::added, gathered("gather", subject, pass.grad_tensor(), axis, picked));
    } else if (pass.needs(Input::added)) {
      Array out = Array::empty(picked.shape(), grad.dtype(), grad.device());
      if (out.numel() > 0) {
        launch(op::Gather{
            .dim = axis, .subject = subject, .source = covered(grad, picked, axis), .index = picked, .out = out});
      }
      pass.set(Input::added, std::move(out));
    }
    pass.pass_on_grad(Input::self);
  });
}

Tensor Tensor::flip(const Dims& dims) const {
  const unsigned mask = dim_mask("flip", dims, array_of(*this, "flip").shape());
  if (dims.empty()) return clone();
  Tensor flipped = *this;
  for (int axis = 0; axis < dim(); ++axis) {
    if (has_dim(mask, axis)) flipped = flipped.index_select(axis, arange(size(axis) - 1, -1, -1, {.device = device()}));
  }
  return flipped.is_same(*this) ? clone() : flipped;
}

Tensor embedding(const Tensor& indices, const Tensor& weight, std::optional<int64_t> padding_idx) {
  const Array list = index_array("embedding", indices);
  const Array& table = floating_array("embedding", weight);
  require_same_device("embedding", {indices, weight});
  if (table.rank() != 2) fail("embedding: the weight has shape {}; it must be [count, width]", table.shape());
  if (padding_idx && (*padding_idx < -table.size(0) || *padding_idx >= table.size(0))) {
    fail("embedding: padding_idx {} is out of range for weight {}", *padding_idx, table.shape());
  }
  if (padding_idx && *padding_idx < 0) *padding_idx += table.size(0);
  return gathered("embedding", "embedding: index", weight, 0, slice_index(list, table.shape(), 0), padding_idx)
      .view(with_inserted(list.shape(), list.rank(), table.size(1)));
}

}  // namespace tessera
