#include <algorithm>

#include <fmt/ranges.h>
#include "autograd/ops/creation.h"
#include "autograd/ops/join.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

/// Consecutive parts of one dimension.
struct Cut {
  int dim;
  std::vector<int64_t> sizes;
  bool drops_dim = false;

  std::vector<Array> parts_of(const Array& whole) const {
    std::vector<Array> parts;
    int64_t start = 0;
    for (const int64_t size : sizes) {
      parts.push_back(drops_dim ? whole.select(dim, start) : whole.narrow(dim, start, size));
      start += size;
    }
    return parts;
  }
};

/// Whether the gradients already are the parts of `whole`, as attention leaves those of a packed projection.
bool lie_in_place(const Backward& pass, const std::vector<Array>& parts) {
  for (size_t index = 0; index < parts.size(); ++index) {
    const Array& grad = pass.grad(index);
    const Array& part = parts[index];
    if (grad.storage() != part.storage() || grad.offset() != part.offset() || !same_strides(grad, part)) return false;
  }
  return true;
}

Tensor joined_grads(const Backward& pass, const Cut& cut) {
  std::vector<Tensor> grads(cut.sizes.size());
  for (size_t index = 0; index < grads.size(); ++index) {
    const Node::Output& part = pass.output(index);
    grads[index] = pass.grad(index).defined() ? pass.grad_tensor(index)
                                              : zeros(part.shape, {.dtype = part.dtype, .device = part.device});
  }
  return cut.drops_dim ? stack(grads, cut.dim) : cat(grads, cut.dim);
}

std::vector<Tensor> cut_into(std::string_view op, const Tensor& x, const Cut& cut) {
  const Array& input = array_of(x);
  const Shape strides = dense_strides_like(input.shape(), input.strides());
  return record_views(op, x, cut.parts_of(input), [cut, shape = input.shape(), strides](Backward& pass) {
    if (pass.creates_graph()) return pass.set(joined_grads(pass, cut));
    if (const Array& first = pass.grad(0); first.defined()) {
      Array whole = first.as_strided(shape, strides, first.offset());
      if (lie_in_place(pass, cut.parts_of(whole))) {
        pass.set(std::move(whole));
        return;
      }
    }
    Array whole = Array::empty_strided(shape, strides, pass.output(0).dtype, pass.output(0).device);
    size_t index = 0;
    for (const Array& part : cut.parts_of(whole)) {
      const Array& grad = pass.grad(index++);
      map_into(part, Fn::copy, {grad.defined() ? Operand(grad) : Operand(0)});
    }
    pass.set(std::move(whole));
  });
}

std::vector<int64_t> even_sizes(int64_t total, int64_t size) {
  std::vector<int64_t> sizes;
  for (int64_t left = total; left > 0 || sizes.empty(); left -= sizes.back()) sizes.push_back(std::min(size, left));
  return sizes;
}

}  // namespace

std::vector<Tensor> Tensor::split(int64_t split_size, int64_t dim) const {
  const int axis = existing_dim("split", dim, *this);
  if (split_size < (size(axis) == 0 ? 0 : 1)) fail("split: the size is {}; it must be positive", split_size);
  return cut_into("split", *this, {axis, even_sizes(size(axis), split_size)});
}

std::vector<Tensor> Tensor::split_with_sizes(const std::vector<int64_t>& sizes, int64_t dim) const {
  const int axis = existing_dim("split_with_sizes", dim, *this);
  int64_t left = size(axis);
  for (const int64_t part : sizes) left = part < 0 || left < 0 ? -1 : left - part;
  if (left != 0) {
    fail("split_with_sizes: sizes [{}] must add up to dimension {} of shape {}", fmt::to_string(fmt::join(sizes, ", ")),
         dim, shape());
  }
  return cut_into("split_with_sizes", *this, {axis, sizes});
}

std::vector<Tensor> Tensor::chunk(int64_t chunks, int64_t dim) const {
  const int axis = existing_dim("chunk", dim, *this);
  if (chunks < 1) fail("chunk: the number of chunks is {}; it must be positive", chunks);
  if (size(axis) == 0) return cut_into("chunk", *this, {axis, std::vector<int64_t>(static_cast<size_t>(chunks))});
  return cut_into("chunk", *this, {axis, even_sizes(size(axis), (size(axis) - 1) / chunks + 1)});
}

std::vector<Tensor> Tensor::unbind(int64_t dim) const {
  const int axis = existing_dim("unbind", dim, *this);
  return cut_into("unbind", *this, {axis, std::vector<int64_t>(static_cast<size_t>(size(axis)), 1), true});
}

}  // namespace tessera
