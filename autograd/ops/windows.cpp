#include "autograd/ops/windows.h"

#include <algorithm>

#include "autograd/ops/creation.h"
#include "autograd/ops/support.h"

namespace tessera::detail {

Shape last_sides(const Shape& shape, int count) { return {shape.end() - count, shape.end()}; }

Shape with_last_sides(Shape shape, const Shape& last) {
  std::copy(last.begin(), last.end(), shape.end() - last.size());
  return shape;
}

void require_sides(std::string_view op, std::string_view name, const Shape& sizes, int64_t least) {
  constexpr int64_t most = int64_t{1} << 30;
  for (const int64_t size : sizes) {
    if (size < least || size > most)
      fail("{}: the {} is {}; each side must be from {} to {}", op, name, sizes, least, most);
  }
}

bool require_spatial(std::string_view op, const Tensor& x, int rank) {
  const Shape& shape = array_of(x, op).shape();
  if ((shape.size() != rank + 1 && shape.size() != rank + 2) || last_sides(shape, rank).numel() == 0) {
    const std::string_view names = rank == 1 ? "L" : (rank == 2 ? "H, W" : "D, H, W");
    fail("{}: the input has shape {}; it must be [N, C, {}] or [C, {}], with {} above 0", op, shape, names, names,
         names);
  }
  return shape.size() == rank + 2;
}

void SlidingWindows::check(std::string_view op) const {
  require_sides(op, "kernel", kernel, 1);
  require_sides(op, "stride", stride, 1);
  require_sides(op, "padding", padding, 0);
  require_sides(op, "dilation", dilation, 1);
}

Shape SlidingWindows::counts(std::string_view op, const Shape& input) const {
  check(op);
  Shape result;
  for (const int64_t size : last_sides(input, rank())) {
    const int axis = result.size();
    const int64_t room = size + 2 * padding[axis] - reach(axis) + (ceil_mode ? stride[axis] - 1 : 0);
    if (room < 0) {
      fail("{}: input {} with padding {} is smaller than kernel {} with dilation {}", op, input, padding, kernel,
           dilation);
    }
    // In ceil mode, no window may start in the padding at the end.
    const int64_t last = room / stride[axis];
    result.push_back(ceil_mode && last * stride[axis] >= size + padding[axis] ? last : last + 1);
  }
  return result;
}

Tensor SlidingWindows::positions(int axis, int64_t count, Device device) const {
  const TensorOptions there{.device = device};
  return arange(0, count * stride[axis], stride[axis], there).unsqueeze(1) +
         arange(0, reach(axis), dilation[axis], there);
}

std::vector<int64_t> symmetric_padding(const Shape& padding) {
  std::vector<int64_t> amounts;
  for (const int64_t amount : padding) amounts.insert(amounts.begin(), 2, amount);
  return amounts;
}

std::vector<int64_t> same_padding(std::string_view op, const SlidingWindows& windows) {
  windows.check(op);
  if (windows.stride != filled_shape(windows.rank(), 1) || windows.padding != filled_shape(windows.rank(), 0)) {
    fail("{}: same_padding needs a stride of 1 and no other padding; the stride is {} and the padding is {}", op,
         windows.stride, windows.padding);
  }
  std::vector<int64_t> amounts;
  for (int axis = 0; axis < windows.rank(); ++axis) {
    amounts.insert(amounts.begin(), {(windows.reach(axis) - 1) / 2, windows.reach(axis) / 2});
  }
  return amounts;
}

}  // namespace tessera::detail
