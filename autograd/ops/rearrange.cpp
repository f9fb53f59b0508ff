#include "autograd/ops/rearrange.h"

#include <algorithm>
#include <functional>

#include "autograd/ops.h"
#include "autograd/ops/positions.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

void require_dimensions(std::string_view op, const Tensor& x, int least) {
  if (array_of(x, op).rank() < least) {
    fail("{}: the input has shape {}; it needs at least {} dimensions", op, x.shape(), least);
  }
}

std::vector<Tensor> split_evenly(std::string_view op, const Tensor& x, int dim, int64_t sections) {
  require_dimensions(op, x, dim + 1);
  if (sections < 1 || x.size(dim) % sections != 0) {
    fail("{}: dimension {} of shape {} has no {} equal sections; use tensor_split", op, dim, x.shape(), sections);
  }
  return x.tensor_split(sections, dim);
}

std::vector<Tensor> split_before(std::string_view op, const Tensor& x, int dim, const std::vector<int64_t>& indices) {
  require_dimensions(op, x, dim + 1);
  return x.tensor_split(indices, dim);
}

int horizontal_dim(std::string_view op, const Tensor& x) { return array_of(x, op).rank() <= 1 ? 0 : 1; }

/// Each tensor, after `raise` has given it enough dimensions.
template <class Raise>
std::vector<Tensor> raised(std::string_view op, std::vector<Tensor> tensors, const Raise& raise) {
  if (tensors.empty()) fail("{}: the list of tensors is empty", op);
  for (Tensor& tensor : tensors) tensor = raise(array_of(tensor, op).rank() == 0 ? tensor.unsqueeze(0) : tensor);
  return tensors;
}

Tensor vector_as_row(const Tensor& x) { return x.dim() == 1 ? x.unsqueeze(0) : x; }
Tensor vector_as_column(const Tensor& x) { return x.dim() == 1 ? x.unsqueeze(1) : x; }

/// The positions of a triangle in which each row holds the columns before `row + edge`, or else the rest.
Tensor triangle_indices(std::string_view op, int64_t rows, int64_t columns, int64_t edge, bool is_lower,
                        const TensorOptions& options) {
  require_non_negative(op, "rows", rows);
  require_non_negative(op, "columns", columns);
  const DType dtype = options.dtype.value_or(DType::i64);
  if (dtype != DType::i64 && dtype != DType::i32) fail("{}: the dtype is {}; it must be i64 or i32", op, dtype);
  // The count is found on the host, so that nothing is read from the device.
  int64_t count = 0;
  for (int64_t row = 0; row < rows; ++row) count += std::clamp<int64_t>(row + edge, 0, columns);
  if (!is_lower) count = rows * columns - count;
  if (count == 0) return empty({2, 0}, {.dtype = dtype, .device = options.device});

  const TensorOptions here{.device = options.device};
  const Tensor edges = clamp(arange(rows, here) + edge, 0, columns);
  const Tensor ends = (is_lower ? edges : columns - edges).cumsum(0);
  const Tensor places = arange(count, here);
  const Tensor row = searchsorted(ends, places + 1);
  const Tensor from_end = places - ends.index_select(0, row);
  return stack({row, is_lower ? from_end + edges.index_select(0, row) : from_end + columns}).to(dtype);
}

}  // namespace

Tensor movedim(const Tensor& x, const Dims& source, const Dims& destination) {
  const Tensor input = array_of(x, "movedim").rank() == 0 ? x.unsqueeze(0) : x;
  const std::vector<int64_t> from = distinct_dims("movedim", source, input);
  const std::vector<int64_t> to = distinct_dims("movedim", destination, input);
  if (from.size() != to.size()) {
    fail("movedim: source {} and destination {} must name equally many dimensions", to_string(source),
         to_string(destination));
  }
  if (x.dim() == 0) return x.view({});
  constexpr int64_t vacant = -1;
  std::vector<int64_t> order(static_cast<size_t>(x.dim()), vacant);
  for (size_t i = 0; i < from.size(); ++i) order[to[i]] = from[i];
  for (int64_t dim = 0; dim < x.dim(); ++dim) {
    if (std::find(from.begin(), from.end(), dim) == from.end()) *std::find(order.begin(), order.end(), vacant) = dim;
  }
  return x.permute(order);
}

std::vector<Tensor> broadcast_tensors(const std::vector<Tensor>& tensors) {
  constexpr std::string_view op = "broadcast_tensors";
  Shape shape;
  for (const Tensor& tensor : tensors) shape = broadcast_shapes(op, shape, array_of(tensor, op).shape());
  std::vector<Tensor> expanded = tensors;
  for (Tensor& tensor : expanded) tensor = tensor.expand(shape);
  return expanded;
}

std::vector<Tensor> vsplit(const Tensor& x, int64_t sections) {
  require_dimensions("vsplit", x, 2);
  return split_evenly("vsplit", x, 0, sections);
}

std::vector<Tensor> hsplit(const Tensor& x, int64_t sections) {
  return split_evenly("hsplit", x, horizontal_dim("hsplit", x), sections);
}

std::vector<Tensor> dsplit(const Tensor& x, int64_t sections) { return split_evenly("dsplit", x, 2, sections); }

std::vector<Tensor> vsplit(const Tensor& x, const std::vector<int64_t>& indices) {
  require_dimensions("vsplit", x, 2);
  return split_before("vsplit", x, 0, indices);
}

std::vector<Tensor> hsplit(const Tensor& x, const std::vector<int64_t>& indices) {
  return split_before("hsplit", x, horizontal_dim("hsplit", x), indices);
}

std::vector<Tensor> dsplit(const Tensor& x, const std::vector<int64_t>& indices) {
  return split_before("dsplit", x, 2, indices);
}

Tensor vstack(const std::vector<Tensor>& tensors) { return cat(raised("vstack", tensors, vector_as_row)); }

Tensor hstack(const std::vector<Tensor>& tensors) {
  const std::vector<Tensor> parts = raised("hstack", tensors, std::identity());
  return cat(parts, horizontal_dim("hstack", parts[0]));
}

Tensor dstack(const std::vector<Tensor>& tensors) {
  const auto with_depth = [](const Tensor& x) { return x.dim() <= 2 ? vector_as_row(x).unsqueeze(2) : x; };
  return cat(raised("dstack", tensors, with_depth), 2);
}

Tensor column_stack(const std::vector<Tensor>& tensors) {
  return cat(raised("column_stack", tensors, vector_as_column), 1);
}

Tensor cartesian_prod(const std::vector<Tensor>& vectors) {
  if (vectors.empty()) fail("cartesian_prod: the list of tensors is empty");
  int64_t count = 1;
  for (const Tensor& vector : vectors) {
    if (array_of(vector, "cartesian_prod").rank() != 1) {
      fail("cartesian_prod: a tensor has shape {}; each must be a vector", vector.shape());
    }
    count *= vector.numel();
  }
  if (vectors.size() == 1) return vectors[0].clone();
  std::vector<Tensor> columns;
  int64_t slower = 1;
  for (const Tensor& vector : vectors) {
    const int64_t faster = count == 0 ? 0 : count / slower / vector.numel();
    columns.push_back(vector.unsqueeze(1).expand({slower, vector.numel(), faster}).reshape({count}));
    slower *= vector.numel();
  }
  return stack(columns, 1);
}

Tensor flipud(const Tensor& x) {
  require_dimensions("flipud", x, 1);
  return x.flip(0);
}

Tensor fliplr(const Tensor& x) {
  require_dimensions("fliplr", x, 2);
  return x.flip(1);
}

Tensor rot90(const Tensor& x, int64_t k, const Dims& dims) {
  require_dimensions("rot90", x, 2);
  const std::vector<int64_t> plane = distinct_dims("rot90", dims, x);
  if (plane.size() != 2) fail("rot90: dims is {}; it must name two dimensions", to_string(dims));
  const int64_t quarters = (k % 4 + 4) % 4;
  if (quarters == 0) return x.clone();
  if (quarters == 2) return x.flip(plane);
  return x.flip(plane[quarters == 1 ? 1 : 0]).transpose(plane[0], plane[1]);
}

Tensor channel_shuffle(const Tensor& x, int64_t groups) {
  require_dimensions("channel_shuffle", x, 3);
  if (groups < 1 || x.size(1) % groups != 0) {
    fail("channel_shuffle: input {} must be [N, C, ...], with C divisible by the {} groups", x.shape(), groups);
  }
  const Tensor order = arange(x.size(1), {.device = x.device()}).view({groups, x.size(1) / groups}).t();
  return x.index_select(1, order.flatten());
}

Tensor take(const Tensor& x, const Tensor& index) {
  const Tensor positions = wrapped_index("take", "take: index", index, array_of(x, "take").numel());
  require_same_device("take", {x, index});
  return x.flatten().index_select(0, positions.flatten()).view(index.shape());
}

Tensor take_along_dim(const Tensor& x, const Tensor& index, std::optional<int64_t> dim) {
  constexpr std::string_view op = "take_along_dim";
  const Shape shape = array_of(x, op).shape();
  const Shape picks = array_of(index, op).shape();
  if (!dim) return take_along_dim(x.flatten(), index.flatten(), 0);
  const int axis = existing_dim(op, *dim, x);
  require_same_device(op, {x, index});
  if (picks.size() != shape.size())
    fail("{}: input {} and index {} must have equally many dimensions", op, shape, picks);
  const Shape others = broadcast_shapes(op, with_size(shape, axis, 1), with_size(picks, axis, 1));
  return x.expand(with_size(others, axis, shape[axis]))
      .gather(
          axis,
          wrapped_index(op, "take_along_dim: index", index, shape[axis]).expand(with_size(others, axis, picks[axis])));
}

Tensor tril_indices(int64_t rows, int64_t columns, int64_t offset, const TensorOptions& options) {
  return triangle_indices("tril_indices", rows, columns, offset + 1, true, options);
}

Tensor triu_indices(int64_t rows, int64_t columns, int64_t offset, const TensorOptions& options) {
  return triangle_indices("triu_indices", rows, columns, offset, false, options);
}

}  // namespace tessera
