#pragma once

#include <optional>

#include "../tensor.h"

// Images are [N, C, H, W] or [C, H, W], with any strides. Results are channels-last in memory.
namespace tessera {

struct ConvOptions {
  Size2 stride = 1;
  Size2 padding = 0;
  Size2 dilation = 1;
  int64_t groups = 1;
  bool same_padding = false;  ///< PyTorch's padding="same". It needs a stride of 1.
};

/// Applies a 2-D convolution. `weight` is [out, C / groups, KH, KW], and `bias` is [out].
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, const ConvOptions& options = {});

struct ConvTransposeOptions {
  Size2 stride = 1;
  Size2 padding = 0;
  Size2 output_padding = 0;  ///< Added to one side of the result. It must be less than the stride or the dilation.
  int64_t groups = 1;
  Size2 dilation = 1;
};

/// Applies a transposed 2-D convolution. `weight` is [C, out / groups, KH, KW], and `bias` is [out].
Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvTransposeOptions& options = {});

struct MaxPoolOptions {
  std::optional<Size2> stride{};  ///< The default is the kernel size.
  Size2 padding = 0;
  bool ceil_mode = false;
  Size2 dilation = 1;
};

struct AvgPoolOptions {
  std::optional<Size2> stride{};  ///< The default is the kernel size.
  Size2 padding = 0;
  bool ceil_mode = false;
  bool count_include_pad = true;
  std::optional<int64_t> divisor_override{};  ///< Divides each window's sum, in place of its size.
};

Tensor max_pool2d(const Tensor& x, Size2 kernel_size, const MaxPoolOptions& options = {});
Tensor avg_pool2d(const Tensor& x, Size2 kernel_size, const AvgPoolOptions& options = {});
Tensor adaptive_max_pool2d(const Tensor& x, Size2 output_size);
Tensor adaptive_avg_pool2d(const Tensor& x, Size2 output_size);

}  // namespace tessera
