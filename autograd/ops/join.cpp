#include "autograd/ops/join.h"

#include <algorithm>

#include "autograd/ops/creation.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

/// `starts` ends with the size of the whole.
Array part_between(const Array& whole, int dim, const std::vector<int64_t>& starts, size_t index) {
  return whole.narrow(dim, starts[index], starts[index + 1] - starts[index]);
}

void concatenate_backward(Backward& pass, int dim, const std::vector<int64_t>& starts) {
  const size_t count = starts.size() - 1;
  if (!pass.creates_graph()) {
    for (size_t index = 0; index < count; ++index) pass.set(index, part_between(pass.grad(), dim, starts, index));
    return;
  }
  // One split, since the gradient of each separate slice would be as large as the whole.
  std::vector<int64_t> sizes(count);
  for (size_t index = 0; index < count; ++index) sizes[index] = starts[index + 1] - starts[index];
  const std::vector<Tensor> parts = pass.grad_tensor().split_with_sizes(sizes, dim);
  for (size_t index = 0; index < count; ++index) pass.set(index, parts[index]);
}

Tensor concatenate(std::string_view op, const std::vector<Tensor>& tensors, int64_t dim) {
  const int axis = existing_dim(op, dim, tensors[0]);
  const Shape others = with_size(tensors[0].shape(), axis, 0);
  std::vector<int64_t> starts{0};
  DType dtype = DType::boolean;
  Array largest = array_of(tensors[0]);
  for (const Tensor& tensor : tensors) {
    const Array& part = array_of(tensor, op);
    require_same_device(op, {tensors[0], tensor});
    if (part.rank() != others.size() || with_size(part.shape(), axis, 0) != others) {
      fail("{}: shapes {} and {} (tensor {}) may differ only in dimension {}", op, tensors[0].shape(), part.shape(),
           starts.size() - 1, dim);
    }
    starts.push_back(starts.back() + part.size(axis));
    dtype = promote_types(dtype, part.dtype());
    if (part.numel() > largest.numel()) largest = part;
  }

  const Shape shape = with_size(others, axis, starts.back());
  const bool images = largest.is_channels_last() && !largest.is_contiguous();
  Array out = images ? Array::empty_channels_last(shape, dtype, largest.device())
                     : Array::empty(shape, dtype, largest.device());
  for (size_t index = 0; index < tensors.size(); ++index)
    copy_into(part_between(out, axis, starts, index), array_of(tensors[index]));
  return record(op, tensors, std::move(out), {},
                [axis, starts = std::move(starts)](Backward& pass) { concatenate_backward(pass, axis, starts); });
}

Tensor pad_dimension(const Tensor& x, int dim, int64_t before, int64_t after, const PadOptions& options) {
  const int64_t size = x.size(dim);
  if (before < -size || after < -size || size + std::min<int64_t>(before, 0) + std::min<int64_t>(after, 0) < 0) {
    fail("pad: amounts {} and {} cut more than dimension {} of shape {} has", before, after, dim, x.shape());
  }
  if (options.mode == PadMode::constant) {
    const int64_t start = std::max<int64_t>(-before, 0);
    const Tensor kept = x.narrow(dim, start, size - start - std::max<int64_t>(-after, 0));
    const auto border = [&](int64_t amount) {
      return full({}, options.value, x.options()).expand(with_size(x.shape(), dim, std::max<int64_t>(amount, 0)));
    };
    return concatenate("pad", {border(before), kept, border(after)}, dim);
  }

  if (options.mode == PadMode::circular) {
    // Negative amounts crop before the rest wraps around.
    const Tensor kept = std::min(before, after) < 0
                            ? pad_dimension(x, dim, std::min<int64_t>(before, 0), std::min<int64_t>(after, 0), {})
                            : x;
    const int64_t length = kept.size(dim);
    if (std::max(before, after) > length) {
      fail("pad: amounts {} and {} would wrap around dimension {} of shape {} more than once", before, after, dim,
           x.shape());
    }
    return concatenate(
        "pad",
        {kept.slice(dim, length - std::max<int64_t>(before, 0)), kept, kept.slice(dim, 0, std::max<int64_t>(after, 0))},
        dim);
  }

  if (size == 0 || (options.mode == PadMode::reflect && std::max(before, after) >= size)) {
    fail("pad: dimension {} of shape {} is too short to give {} and {} elements of padding", dim, x.shape(), before,
         after);
  }
  const Tensor positions = arange(-before, size + after, {.device = x.device()});
  return x.index_select(dim, options.mode == PadMode::reflect ? (size - 1) - abs((size - 1) - abs(positions))
                                                              : clamp(positions, 0, size - 1));
}

}  // namespace

Tensor cat(const std::vector<Tensor>& tensors, int64_t dim) {
  if (tensors.empty()) fail("cat: the list of tensors is empty");
  // An empty vector fits any shape, so that a loop can start from one.
  const auto is_filler = [](const Tensor& x) { return array_of(x, "cat").shape() == Shape{0}; };
  const auto model = std::find_if_not(tensors.begin(), tensors.end(), is_filler);
  if (model == tensors.end()) return concatenate("cat", tensors, 0);
  if (std::none_of(tensors.begin(), tensors.end(), is_filler)) return concatenate("cat", tensors, dim);
  std::vector<Tensor> parts = tensors;
  for (Tensor& part : parts) {
    if (is_filler(part)) part = part.reshape(with_size(model->shape(), existing_dim("cat", dim, *model), 0));
  }
  return concatenate("cat", parts, dim);
}

Tensor stack(const std::vector<Tensor>& tensors, int64_t dim) {
  if (tensors.empty()) fail("stack: the list of tensors is empty");
  const Shape& shape = array_of(tensors[0], "stack").shape();
  const int axis = wrap_new_dim("stack", dim, shape);
  std::vector<Tensor> slices;
  for (const Tensor& tensor : tensors) {
    if (array_of(tensor, "stack").shape() != shape) {
      fail("stack: shapes {} and {} (tensor {}) must be equal", shape, tensor.shape(), slices.size());
    }
    slices.push_back(tensor.unsqueeze(axis));
  }
  return concatenate("stack", slices, axis);
}

Tensor pad(const Tensor& x, const std::vector<int64_t>& padding, const PadOptions& options) {
  const int rank = array_of(x, "pad").rank();
  if (padding.size() % 2 != 0 || padding.size() > 2 * static_cast<size_t>(rank)) {
    fail("pad: {} amounts do not fit shape {}; give a pair for each of the last dimensions", padding.size(), x.shape());
  }
  Tensor padded = x;
  for (size_t pair = 0; pair < padding.size() / 2; ++pair) {
    const int64_t before = padding[2 * pair];
    const int64_t after = padding[2 * pair + 1];
    if (before != 0 || after != 0)
      padded = pad_dimension(padded, rank - 1 - static_cast<int>(pair), before, after, options);
  }
  return padded.is_same(x) ? x.clone() : padded;
}

}  // namespace tessera
