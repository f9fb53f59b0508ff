#pragma once

#include "../tensor.h"
#include "size3.h"

// Convolutions of signals [N, C, L] and volumes [N, C, D, H, W]. N may be left out. Weights and options are those of
// `conv2d` and `conv_transpose2d`, with one or three spatial dimensions.
namespace tessera {

template <class Size>
struct ConvNdOptions {
  Size stride = 1;
  Size padding = 0;
  Size dilation = 1;
  int64_t groups = 1;
  bool same_padding = false;  ///< PyTorch's padding="same". It needs a stride of 1.
};

template <class Size>
struct ConvTransposeNdOptions {
  Size stride = 1;
  Size padding = 0;
  Size output_padding = 0;
  int64_t groups = 1;
  Size dilation = 1;
};

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const ConvNdOptions<int64_t>& options = {});
/// It copies each plane of x once for each window along the depth that holds it.
Tensor conv3d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
              const ConvNdOptions<nn::Size3>& options = {});

Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvTransposeNdOptions<int64_t>& options = {});
Tensor conv_transpose3d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvTransposeNdOptions<nn::Size3>& options = {});

}  // namespace tessera
