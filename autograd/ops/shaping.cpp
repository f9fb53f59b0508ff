#include "autograd/ops/shaping.h"

#include <algorithm>

#include "autograd/ops/creation.h"
#include "autograd/ops/join.h"
#include "autograd/ops/positions.h"
#include "autograd/ops/search.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

Tensor row_major_copy(const Tensor& x) { return x.is_contiguous() ? x.clone() : x.contiguous(); }

/// Repeats each block of the dimensions from `inner` on, and counts the copies in dimension `dim`.
Tensor repeat_blocks(std::string_view op, const Tensor& x, int inner, int dim, int64_t count) {
  const Shape shape = x.shape();
  const int64_t blocks = Shape(shape.begin(), shape.begin() + inner).numel();
  const int64_t length = Shape(shape.begin() + inner, shape.end()).numel();
  check_shape(op, {blocks, count, length}, x.dtype());
  return row_major_copy(x.reshape({blocks, 1, length}).expand({blocks, count, length}))
      .view(with_size(shape, dim, shape[dim] * count));
}

Tensor repeat_whole(std::string_view op, const Tensor& x, const Shape& repeats) {
  if (std::any_of(repeats.begin(), repeats.end(), [](int64_t count) { return count < 0; })) {
    fail("{}: the counts are {}; none may be negative", op, repeats);
  }
  Tensor result = x;
  while (result.dim() < repeats.size()) result = result.unsqueeze(0);
  if (std::all_of(repeats.begin(), repeats.end(), [](int64_t count) { return count == 1; }))
    return row_major_copy(result);
  for (int dim = repeats.size() - 1; dim >= 0; --dim) {
    if (repeats[dim] != 1) result = repeat_blocks(op, result, dim, dim, repeats[dim]);
  }
  return result;
}

Tensor roll_once(const Tensor& x, int dim, int64_t shift) {
  const int64_t size = x.size(dim);
  const int64_t moved = size == 0 ? 0 : (shift % size + size) % size;
  const std::vector<Tensor> parts = x.split_with_sizes({size - moved, moved}, dim);
  return cat({parts[1], parts[0]}, dim);
}

}  // namespace

Tensor atleast_1d(const Tensor& x) { return array_of(x, "atleast_1d").rank() < 1 ? x.unsqueeze(0) : x; }
Tensor atleast_2d(const Tensor& x) { return array_of(x, "atleast_2d").rank() < 2 ? atleast_1d(x).unsqueeze(0) : x; }
Tensor atleast_3d(const Tensor& x) { return array_of(x, "atleast_3d").rank() < 3 ? atleast_2d(x).unsqueeze(2) : x; }

Tensor Tensor::repeat(const Shape& repeats) const {
  if (repeats.size() < array_of(*this, "repeat").rank()) {
    fail("repeat: counts {} do not fit shape {}; give one for each dimension, or use tile()", repeats, shape());
  }
  return repeat_whole("repeat", *this, repeats);
}

Tensor Tensor::tile(const Shape& repeats) const {
  Shape counts = repeats;
  while (counts.size() < array_of(*this, "tile").rank()) counts = with_inserted(counts, 0, 1);
  return repeat_whole("tile", *this, counts);
}

Tensor Tensor::repeat_interleave(int64_t repeats, std::optional<int64_t> dim) const {
  constexpr std::string_view op = "repeat_interleave";
  impl_of(*this, op);
  require_non_negative(op, "repeats", repeats);
  const int axis = dim ? existing_dim(op, *dim, *this) : 0;
  return repeat_blocks(op, dim ? *this : flatten(), axis + 1, axis, repeats);
}

Tensor Tensor::repeat_interleave(const Tensor& repeats, std::optional<int64_t> dim,
                                 std::optional<int64_t> output_size) const {
  constexpr std::string_view op = "repeat_interleave";
  impl_of(*this, op);
  const int axis = dim ? existing_dim(op, *dim, *this) : 0;
  const Tensor input = dim ? *this : flatten();
  const Tensor given = wrap(index_array(op, repeats));
  require_same_device(op, {*this, given});
  if (!broadcasts_to(given.shape(), {input.size(axis)})) {
    fail("{}: repeats {} do not fit {} slices; give one count, or one for each", op, given.shape(), input.size(axis));
  }
  const Tensor counts = given.expand({input.size(axis)});
  const Tensor zero = checked_none("repeat_interleave: no count may be negative; the violation count", counts < 0);
  if (!output_size) require_readable(op, counts, "pass output_size");
  const int64_t total =
      require_non_negative(op, "output_size", output_size ? *output_size : counts.sum().item<int64_t>());
  const Tensor excess =
      checked_index(op, "repeat_interleave: the sum of the counts minus output_size", counts.sum() - total, 1);
  const Tensor places = arange(total, counts.options()) + (zero + excess);
  return input.index_select(axis, searchsorted(counts.cumsum(0), places, {.right = true}));
}

Tensor Tensor::roll(const Dims& shifts, const Dims& dims) const {
  impl_of(*this, "roll");
  if (shifts.size() != std::max(dims.size(), 1)) {
    fail("roll: shifts {} do not fit dimensions {}; give one for each, or one alone", shifts, dims);
  }
  if (dims.empty()) return roll_once(flatten(), 0, *shifts.begin()).view(shape());
  Tensor result = *this;
  const int64_t* shift = shifts.begin();
  for (const int64_t dim : dims) result = roll_once(result, existing_dim("roll", dim, *this), *shift++);
  return result;
}

Tensor Tensor::unfold(int64_t dim, int64_t size, int64_t step) const {
  const int axis = wrap_dim("unfold", dim, array_of(*this, "unfold").shape());
  const int64_t length = this->dim() == 0 ? 1 : this->size(axis);
  require_positive("unfold", "step", step);
  if (size < 0 || size > length) {
    fail("unfold: the size is {}; dimension {} of shape {} allows 0 to {}", size, dim, shape(), length);
  }
  if (this->dim() == 0) return unsqueeze(0).narrow(0, 0, size).clone();
  const int64_t windows = (length - size) / step + 1;
  const TensorOptions here{.device = device()};
  const Tensor positions = arange(windows, here).unsqueeze(1) * step + arange(size, here);
  std::vector<int64_t> order;
  order.reserve(this->dim() + 1);
  for (int other = 0; other < this->dim(); ++other) order.push_back(other > axis ? other + 1 : other);
  order.push_back(axis + 1);
  return index_select(axis, positions.flatten()).unflatten(axis, {windows, size}).permute(order);
}

std::vector<Tensor> Tensor::tensor_split(int64_t sections, int64_t dim) const {
  const int64_t length = size(existing_dim("tensor_split", dim, *this));
  require_positive("tensor_split", "the number of sections", sections);
  std::vector<int64_t> sizes(static_cast<size_t>(sections), length / sections);
  std::fill_n(sizes.begin(), length % sections, length / sections + 1);
  return split_with_sizes(sizes, dim);
}

std::vector<Tensor> Tensor::tensor_split(const std::vector<int64_t>& indices, int64_t dim) const {
  const int64_t length = size(existing_dim("tensor_split", dim, *this));
  std::vector<int64_t> bounds{0};
  for (const int64_t index : indices)
    bounds.push_back(std::clamp<int64_t>(index < 0 ? index + length : index, 0, length));
  bounds.push_back(length);
  std::vector<int64_t> sizes;
  for (size_t part = 1; part < bounds.size(); ++part) sizes.push_back(bounds[part] - bounds[part - 1]);
  // One split has one gradient of the whole tensor, whereas each slice has its own.
  if (std::is_sorted(bounds.begin(), bounds.end())) return split_with_sizes(sizes, dim);
  std::vector<Tensor> parts;
  for (size_t part = 1; part < bounds.size(); ++part) parts.push_back(slice(dim, bounds[part - 1], bounds[part]));
  return parts;
}

std::vector<Tensor> Tensor::tensor_split(std::initializer_list<int64_t> indices, int64_t dim) const {
  return tensor_split(std::vector<int64_t>(indices), dim);
}

std::vector<Tensor> Tensor::tensor_split(const Tensor& indices_or_sections, int64_t dim) const {
  const Tensor given = wrap(index_array("tensor_split", indices_or_sections));
  if (given.dim() > 1) fail("tensor_split: the indices have shape {}; they must have one dimension", given.shape());
  require_readable("tensor_split", given, "pass the indices as numbers");
  return given.dim() == 0 ? tensor_split(given.item<int64_t>(), dim) : tensor_split(given.to_vector<int64_t>(), dim);
}

}  // namespace tessera
