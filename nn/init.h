#pragma once

#include "../autograd/tensor.h"

// Each function fills a floating tensor, records no history and returns it. On a parameter that is still unfilled it
// only replaces the initialiser. Either way, a random one takes one draw from the default generator now.
namespace tessera::nn::init {

Tensor constant_(const Tensor& tensor, double value);
Tensor zeros_(const Tensor& tensor);
Tensor ones_(const Tensor& tensor);
Tensor uniform_(const Tensor& tensor, double low = 0, double high = 1);
Tensor normal_(const Tensor& tensor, double mean = 0, double stddev = 1);
/// The bounds are absolute, not multiples of `stddev`.
Tensor trunc_normal_(const Tensor& tensor, double mean = 0, double stddev = 1, double low = -2, double high = 2);

Tensor xavier_uniform_(const Tensor& tensor, double gain = 1);
Tensor xavier_normal_(const Tensor& tensor, double gain = 1);

enum class FanMode : uint8_t { fan_in, fan_out };

/// The gain is that of a leaky ReLU with the given slope.
Tensor kaiming_uniform_(const Tensor& tensor, double negative_slope = 0, FanMode mode = FanMode::fan_in);
Tensor kaiming_normal_(const Tensor& tensor, double negative_slope = 0, FanMode mode = FanMode::fan_in);

/// Makes the rows or the columns orthonormal, whichever are fewer, times `gain`. It always fills at once.
Tensor orthogonal_(const Tensor& tensor, double gain = 1);

/// Makes a convolution's weight [out, in, KH, KW] pass its first min(out, in) channels through; the rest is zeros. With
/// `keep_rest`, the further filters keep their values. It always fills at once.
Tensor dirac_(const Tensor& tensor, bool keep_rest = false);

/// Makes a convolution's weight [out, C, KH, KW] whiten the patches of `images` [N, C, H, W]: filter i is eigenvector i
/// of their second moments, largest first, over sqrt(eigenvalue + eps). `out` is C KH KW, at most 1,024, or twice that
/// for the negatives too. It always fills at once.
Tensor whitening_(const Tensor& tensor, const Tensor& images, double eps = 5e-4);

}  // namespace tessera::nn::init
