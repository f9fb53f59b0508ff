// Each of these is one 2-D convolution. A signal is an image of height 1. For a volume, the kernel's depth joins the
// channels, and the planes join the batch.

#include "autograd/ops/convolution_nd.h"

#include <algorithm>

#include "autograd/ops/convolution.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/join.h"
#include "autograd/ops/support.h"
#include "autograd/ops/windows.h"

namespace tessera {

using namespace detail;

namespace {

Size2 plane_of(nn::Size3 size) { return {size.height, size.width}; }

/// Checks the tensors against each other, and returns the windows.
template <class Options>
SlidingWindows filter_windows(std::string_view op, const Tensor& x, const Tensor& weight, const Tensor& bias,
                              const Options& options, bool transposed) {
  const int rank = sides(options.stride).size();
  const int64_t groups = options.groups;
  require_spatial(op, x, rank);
  impl_of(weight, op);
  product_type(op, {x, weight, bias});
  require_sides(op, "number of groups", {groups}, 1);
  if (weight.dim() != rank + 2 || weight.numel() == 0 || weight.size(0) % groups != 0) {
    fail(
        "{}: weight {} must be a non-empty [{} / groups, kernel...] with {} dimensions, and {} groups must divide its "
        "first",
        op, weight.shape(), transposed ? "in, out" : "out, in", rank + 2, groups);
  }
  int64_t inputs = weight.size(1) * groups;
  int64_t outputs = weight.size(0);
  if (transposed) std::swap(inputs, outputs);
  if (x.size(-rank - 1) != inputs) {
    fail("{}: input {} does not fit weight {} with {} groups; it must have {} channels", op, x.shape(), weight.shape(),
         groups, inputs);
  }
  if (bias.defined() && bias.shape() != Shape{outputs}) {
    fail("{}: bias {} does not fit weight {}; it must be [{}]", op, bias.shape(), weight.shape(), outputs);
  }
  return {last_sides(weight.shape(), rank), sides(options.stride), sides(options.padding), sides(options.dilation)};
}

/// The spatial sizes of a transposed convolution's result.
Shape transposed_sides(std::string_view op, const Shape& input, const SlidingWindows& windows, const Shape& extra) {
  windows.check(op);
  require_sides(op, "output_padding", extra, 0);
  Shape result;
  for (const int64_t size : last_sides(input, windows.rank())) {
    const int axis = result.size();
    if (extra[axis] >= std::max(windows.stride[axis], windows.dilation[axis])) {
      fail("{}: output_padding {} must be less than stride {} or dilation {}", op, extra, windows.stride,
           windows.dilation);
    }
    result.push_back((size - 1) * windows.stride[axis] + windows.reach(axis) + extra[axis] - 2 * windows.padding[axis]);
    if (result.back() < 1) fail("{}: padding {} leaves nothing of the result for input {}", op, windows.padding, input);
  }
  return result;
}

}  // namespace

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvNdOptions<int64_t>& options) {
  const SlidingWindows windows = filter_windows("conv1d", x, weight, bias, options, /*transposed=*/false);
  if (options.same_padding) {
    same_padding("conv1d", windows);
  } else {
    windows.counts("conv1d", x.shape());
  }
  return conv2d(
             x.unsqueeze(-2), weight.unsqueeze(-2), bias,
             {{1, options.stride}, {0, options.padding}, {1, options.dilation}, options.groups, options.same_padding})
      .squeeze(-2);
}

Tensor conv3d(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvNdOptions<nn::Size3>& options) {
  const SlidingWindows windows = filter_windows("conv3d", x, weight, bias, options, /*transposed=*/false);
  if (options.same_padding) {
    return conv3d(pad(x, same_padding("conv3d", windows)), weight, bias,
                  {.dilation = options.dilation, .groups = options.groups});
  }
  const int64_t depth = windows.counts("conv3d", x.shape())[0];
  if (x.dim() == 4) return conv3d(x.unsqueeze(0), weight, bias, options).squeeze(0);

  const int64_t margin = options.padding.depth;
  const Tensor padded = margin == 0 ? x : pad(x, {0, 0, 0, 0, margin, margin});
  const Tensor planes = windows.positions(0, depth, x.device());
  const Tensor stacked = padded.index_select(2, planes.flatten()).unflatten(2, planes.shape());  // [N, C, D, KD, H, W]
  // The copy that joins the dimensions also makes the images channels-last.
  const Tensor images = stacked.permute({0, 2, 4, 5, 1, 3}).contiguous().flatten(4).flatten(0, 1).permute({0, 3, 1, 2});
  return conv2d(images, weight.flatten(1, 2), bias,
                {plane_of(options.stride), plane_of(options.padding), plane_of(options.dilation), options.groups})
      .unflatten(0, {x.size(0), depth})
      .transpose(1, 2);
}

Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvTransposeNdOptions<int64_t>& options) {
  constexpr std::string_view op = "conv_transpose1d";
  const SlidingWindows windows = filter_windows(op, x, weight, bias, options, /*transposed=*/true);
  transposed_sides(op, x.shape(), windows, sides(options.output_padding));
  return conv_transpose2d(x.unsqueeze(-2), weight.unsqueeze(-2), bias,
                          {{1, options.stride},
                           {0, options.padding},
                           {0, options.output_padding},
                           options.groups,
                           {1, options.dilation}})
      .squeeze(-2);
}

Tensor conv_transpose3d(const Tensor& x, const Tensor& weight, const Tensor& bias,
                        const ConvTransposeNdOptions<nn::Size3>& options) {
  constexpr std::string_view op = "conv_transpose3d";
  const SlidingWindows windows = filter_windows(op, x, weight, bias, options, /*transposed=*/true);
  const Shape size = transposed_sides(op, x.shape(), windows, sides(options.output_padding));
  if (x.dim() == 4) return conv_transpose3d(x.unsqueeze(0), weight, bias, options).squeeze(0);

  const int64_t outputs = weight.size(1) * options.groups;
  const Tensor images =
      conv_transpose2d(x.transpose(1, 2).flatten(0, 1), weight.flatten(1, 2), {},
                       {plane_of(options.stride), plane_of(options.padding), plane_of(options.output_padding),
                        options.groups, plane_of(options.dilation)});
  // Each input plane has made KD output planes, which overlap those of its neighbours.
  const Tensor planes = images.unflatten(1, {outputs, windows.kernel[0]})
                            .unflatten(0, {x.size(0), x.size(2)})
                            .transpose(1, 2)
                            .flatten(2, 3);
  const Tensor targets = windows.positions(0, x.size(2), x.device()).view({-1, 1, 1}).expand(planes.shape());
  const Shape padded{x.size(0), outputs, size[0] + 2 * options.padding.depth, size[1], size[2]};
  const Tensor start = bias.defined() ? bias.to(planes.dtype()).view({outputs, 1, 1, 1}) : zeros({}, planes.options());
  return start.expand(padded).scatter_add(2, targets, planes).narrow(2, options.padding.depth, size[0]);
}

}  // namespace tessera
