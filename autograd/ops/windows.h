#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "autograd/ops/size3.h"
#include "autograd/tensor.h"

// The sliding windows of convolutions, pools and patches, in any number of dimensions.
namespace tessera::detail {

/// One size for each spatial dimension.
inline Shape sides(int64_t length) { return {length}; }
inline Shape sides(Size2 size) { return {size.height, size.width}; }
inline Shape sides(nn::Size3 size) { return {size.depth, size.height, size.width}; }

Shape last_sides(const Shape& shape, int count);
/// Replaces the last sizes of `shape`.
Shape with_last_sides(Shape shape, const Shape& last);

/// Requires each size to be at least `least`, and small enough that arithmetic on windows cannot overflow.
void require_sides(std::string_view op, std::string_view name, const Shape& sizes, int64_t least);
/// Requires [N, C, ...] or [C, ...], with `rank` spatial sizes above 0. Returns whether there is an N.
bool require_spatial(std::string_view op, const Tensor& x, int rank);

struct SlidingWindows {
  Shape kernel;
  Shape stride;
  Shape padding;
  Shape dilation;
  bool ceil_mode = false;

  int rank() const { return kernel.size(); }
  /// From a window's first element to its last.
  int64_t reach(int axis) const { return (kernel[axis] - 1) * dilation[axis] + 1; }
  void check(std::string_view op) const;
  /// Checks the settings, and returns how many windows fit along each of the last dimensions of `input`.
  Shape counts(std::string_view op, const Shape& input) const;
  /// i64 [count, kernel]: what each window reads along an axis, counted from the start of the padding.
  Tensor positions(int axis, int64_t count, Device device) const;
};

/// Amounts for `pad`, equal on both sides.
std::vector<int64_t> symmetric_padding(const Shape& padding);
/// Amounts for `pad` that make a convolution keep its input's size. It refuses a stride or any other padding.
std::vector<int64_t> same_padding(std::string_view op, const SlidingWindows& windows);

}  // namespace tessera::detail
