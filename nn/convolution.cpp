#include "nn/convolution.h"

#include "nn/layer_support.h"

namespace tessera::nn {

using namespace detail;

namespace {

Shape filter_shape(int64_t inputs, int64_t outputs, Size2 kernel, int64_t groups, bool transposed = false) {
  if (std::min({inputs, outputs, kernel.height, kernel.width, groups}) < 1 || inputs % groups != 0 ||
      outputs % groups != 0) {
    fail("{}: {} to {} channels, kernel {} and {} groups must be positive, and the groups must divide the channels",
         transposed ? "ConvTranspose2d" : "Conv2d", inputs, outputs, kernel, groups);
  }
  if (transposed) std::swap(inputs, outputs);
  return {outputs, inputs / groups, kernel.height, kernel.width};
}

}  // namespace

Conv2d::Conv2d(int64_t in_channels, int64_t out_channels, Size2 kernel_size, const Options& options)
    : weight(parameter("weight", filter_shape(in_channels, out_channels, kernel_size, options.groups))),
      bias(options.bias ? parameter("bias", Shape{out_channels}) : parameter("bias", Tensor())),
      options_(options) {
  init_affine(weight, bias);
}

Tensor Conv2d::forward(const Tensor& x) {
  return conv2d(x, weight, bias, {options_.stride, options_.padding, options_.dilation, options_.groups});
}

std::string Conv2d::extra_repr() const {
  std::string out =
      text("{}, {}, {}", weight.size(1) * options_.groups, weight.size(0), Size2(weight.size(2), weight.size(3)));
  if (options_.stride != 1) out += text(", stride={}", options_.stride);
  if (options_.padding != 0) out += text(", padding={}", options_.padding);
  if (options_.dilation != 1) out += text(", dilation={}", options_.dilation);
  if (options_.groups != 1) out += text(", groups={}", options_.groups);
  return bias.defined() ? out : out + ", bias=false";
}

ConvTranspose2d::ConvTranspose2d(int64_t in_channels, int64_t out_channels, Size2 kernel_size, const Options& options)
    : weight(parameter("weight", filter_shape(in_channels, out_channels, kernel_size, options.groups, true))),
      bias(options.bias ? parameter("bias", Shape{out_channels}) : parameter("bias", Tensor())),
      options_(options) {
  init_affine(weight, bias);
}

Tensor ConvTranspose2d::forward(const Tensor& x) {
  return conv_transpose2d(
      x, weight, bias,
      {options_.stride, options_.padding, options_.output_padding, options_.groups, options_.dilation});
}

std::string ConvTranspose2d::extra_repr() const {
  return text("{}, {}, {}, stride={}", weight.size(0), weight.size(1) * options_.groups,
              Size2(weight.size(2), weight.size(3)), options_.stride);
}

}  // namespace tessera::nn
