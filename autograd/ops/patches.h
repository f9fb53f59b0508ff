#pragma once

#include "../tensor.h"

// Operations that move pixels between space and channels.
namespace tessera {

struct UnfoldOptions {
  Size2 dilation = 1;
  Size2 padding = 0;
  Size2 stride = 1;
};

/// Copies each of the L windows of x [N, C, H, W] into a column of the result, [N, C KH KW, L]. N may be left out. This
/// is `torch.nn.functional.unfold`; `Tensor::unfold` is another operation.
Tensor unfold(const Tensor& x, Size2 kernel_size, const UnfoldOptions& options = {});
/// Adds the columns of x [N, C KH KW, L] into their windows of an image. This is the adjoint of `unfold`.
Tensor fold(const Tensor& x, Size2 output_size, Size2 kernel_size, const UnfoldOptions& options = {});

/// Rearranges [..., C r r, H, W] as [..., C, H r, W r].
Tensor pixel_shuffle(const Tensor& x, int64_t upscale_factor);
/// Undoes `pixel_shuffle`.
Tensor pixel_unshuffle(const Tensor& x, int64_t downscale_factor);

}  // namespace tessera
