#include "nn/convolution.h"

#include "autograd/ops/windows.h"
#include "nn/convolution_nd.h"
#include "nn/layer_support.h"

namespace tessera::nn {

using namespace detail;

namespace {

/// Prints as the sizes are written in code.
std::string sides_text(const Shape& sizes) {
  if (sizes.size() == 2) return text("{}", Size2(sizes[0], sizes[1]));
  return sizes.size() == 1 ? text("{}", sizes[0]) : text("{}", sizes);
}

Shape filter_shape(std::string_view layer, int64_t inputs, int64_t outputs, const Shape& kernel, int64_t groups,
                   bool transposed = false) {
  if (std::min({inputs, outputs, std::ranges::min(kernel), groups}) < 1 || inputs % groups != 0 ||
      outputs % groups != 0) {
    fail("{}: {} to {} channels, kernel {} and {} groups must be positive, and the groups must divide the channels",
         layer, inputs, outputs, sides_text(kernel), groups);
  }
  if (transposed) std::swap(inputs, outputs);
  Shape shape{outputs, inputs / groups};
  for (const int64_t side : kernel) shape.push_back(side);
  return shape;
}

Shape kernel_of(const Tensor& weight) { return last_sides(weight.shape(), weight.shape().size() - 2); }

/// Calls `convolution`, having first applied any padding that is not zeros.
template <class Convolution, class Options>
Tensor convolve(std::string_view layer, const Convolution& convolution, const Tensor& x, const Tensor& weight,
                const Tensor& bias, const Options& options) {
  if (options.padding_mode == PadMode::constant) {
    return convolution(x, weight, bias,
                       {options.stride, options.padding, options.dilation, options.groups, options.same_padding});
  }
  const SlidingWindows windows{kernel_of(weight), sides(options.stride), sides(options.padding),
                               sides(options.dilation)};
  require_spatial(layer, x, windows.rank());
  windows.check(layer);
  const Tensor padded = pad(x, options.same_padding ? same_padding(layer, windows) : symmetric_padding(windows.padding),
                            {.mode = options.padding_mode});
  return convolution(padded, weight, bias, {options.stride, 0, options.dilation, options.groups});
}

template <class Options>
std::string describe_convolution(const Tensor& weight, const Tensor& bias, const Options& options) {
  std::string out = text("{}, {}, {}", weight.size(1) * options.groups, weight.size(0), sides_text(kernel_of(weight)));
  if (options.stride != 1) out += text(", stride={}", sides_text(sides(options.stride)));
  if (options.padding != 0) out += text(", padding={}", sides_text(sides(options.padding)));
  if (options.same_padding) out += ", padding=same";
  if (options.dilation != 1) out += text(", dilation={}", sides_text(sides(options.dilation)));
  if (options.groups != 1) out += text(", groups={}", options.groups);
  return bias.defined() ? out : out + ", bias=false";
}

template <class Options>
std::string describe_transposed(const Tensor& weight, const Options& options) {
  return text("{}, {}, {}, stride={}", weight.size(0), weight.size(1) * options.groups, sides_text(kernel_of(weight)),
              sides_text(sides(options.stride)));
}

}  // namespace

Conv1d::Conv1d(int64_t in_channels, int64_t out_channels, int64_t kernel_size, const Options& options)
    : weight(
          parameter("weight", filter_shape("Conv1d", in_channels, out_channels, sides(kernel_size), options.groups))),
      bias(options.bias ? parameter("bias", Shape{out_channels}) : parameter("bias", Tensor())),
      options_(options) {
  init_affine(weight, bias);
}

Tensor Conv1d::forward(const Tensor& x) { return convolve("Conv1d", conv1d, x, weight, bias, options_); }
std::string Conv1d::extra_repr() const { return describe_convolution(weight, bias, options_); }

Conv2d::Conv2d(int64_t in_channels, int64_t out_channels, Size2 kernel_size, const Options& options)
    : weight(
          parameter("weight", filter_shape("Conv2d", in_channels, out_channels, sides(kernel_size), options.groups))),
      bias(options.bias ? parameter("bias", Shape{out_channels}) : parameter("bias", Tensor())),
      options_(options) {
  init_affine(weight, bias);
}

Tensor Conv2d::forward(const Tensor& x) { return convolve("Conv2d", conv2d, x, weight, bias, options_); }
std::string Conv2d::extra_repr() const { return describe_convolution(weight, bias, options_); }

Conv3d::Conv3d(int64_t in_channels, int64_t out_channels, Size3 kernel_size, const Options& options)
    : weight(
          parameter("weight", filter_shape("Conv3d", in_channels, out_channels, sides(kernel_size), options.groups))),
      bias(options.bias ? parameter("bias", Shape{out_channels}) : parameter("bias", Tensor())),
      options_(options) {
  init_affine(weight, bias);
}

Tensor Conv3d::forward(const Tensor& x) { return convolve("Conv3d", conv3d, x, weight, bias, options_); }
std::string Conv3d::extra_repr() const { return describe_convolution(weight, bias, options_); }

ConvTranspose1d::ConvTranspose1d(int64_t in_channels, int64_t out_channels, int64_t kernel_size, const Options& options)
    : weight(parameter("weight", filter_shape("ConvTranspose1d", in_channels, out_channels, sides(kernel_size),
                                              options.groups, /*transposed=*/true))),
      bias(options.bias ? parameter("bias", Shape{out_channels}) : parameter("bias", Tensor())),
      options_(options) {
  init_affine(weight, bias);
}

Tensor ConvTranspose1d::forward(const Tensor& x) {
  return conv_transpose1d(
      x, weight, bias,
      {options_.stride, options_.padding, options_.output_padding, options_.groups, options_.dilation});
}
std::string ConvTranspose1d::extra_repr() const { return describe_transposed(weight, options_); }

ConvTranspose2d::ConvTranspose2d(int64_t in_channels, int64_t out_channels, Size2 kernel_size, const Options& options)
    : weight(parameter("weight", filter_shape("ConvTranspose2d", in_channels, out_channels, sides(kernel_size),
                                              options.groups, /*transposed=*/true))),
      bias(options.bias ? parameter("bias", Shape{out_channels}) : parameter("bias", Tensor())),
      options_(options) {
  init_affine(weight, bias);
}

Tensor ConvTranspose2d::forward(const Tensor& x) {
  return conv_transpose2d(
      x, weight, bias,
      {options_.stride, options_.padding, options_.output_padding, options_.groups, options_.dilation});
}
std::string ConvTranspose2d::extra_repr() const { return describe_transposed(weight, options_); }

ConvTranspose3d::ConvTranspose3d(int64_t in_channels, int64_t out_channels, Size3 kernel_size, const Options& options)
    : weight(parameter("weight", filter_shape("ConvTranspose3d", in_channels, out_channels, sides(kernel_size),
                                              options.groups, /*transposed=*/true))),
      bias(options.bias ? parameter("bias", Shape{out_channels}) : parameter("bias", Tensor())),
      options_(options) {
  init_affine(weight, bias);
}

Tensor ConvTranspose3d::forward(const Tensor& x) {
  return conv_transpose3d(
      x, weight, bias,
      {options_.stride, options_.padding, options_.output_padding, options_.groups, options_.dilation});
}
std::string ConvTranspose3d::extra_repr() const { return describe_transposed(weight, options_); }

}  // namespace tessera::nn
