#pragma once

#include "../autograd/tensor.h"

// Each function fills a floating-point tensor in place, with gradients off, and returns it. On a parameter that is not
// yet materialised, it only replaces the initialiser. Either way, a random one advances the default generator now.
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

/// Makes the rows or the columns orthonormal, whichever are fewer, and scales by `gain`. It always fills immediately.
Tensor orthogonal_(const Tensor& tensor, double gain = 1);

/// Makes a convolution's weight [out, in, KH, KW] pass its first min(out, in) channels through, and zeroes the rest.
/// With `keep_rest`, the remaining filters keep their values. It always fills immediately.
Tensor dirac_(const Tensor& tensor, bool keep_rest = false);

/// Makes a convolution's weight [out, C, KH, KW] whiten the patches of `images` [N, C, H, W]. Filter i is eigenvector i
/// of the patches' second moments, largest first, divided by sqrt(eigenvalue + eps). `out` must be C KH KW (at most
/// 1,024), or twice that to include the negated filters. It always fills immediately.
Tensor whitening_(const Tensor& tensor, const Tensor& images, double eps = 5e-4);

}  // namespace tessera::nn::init
