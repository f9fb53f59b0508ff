#pragma once

#include "../tensor.h"

// The less common activation functions. They round 16-bit results once. All but `softsign` and `tanhshrink` need
// floating-point tensors.
namespace tessera {

/// Computes x for positive x, and alpha (exp(x / alpha) - 1) for the rest.
Tensor celu(const Tensor& x, double alpha = 1);
/// The ELU whose constants keep a mean of 0 and a variance of 1.
Tensor selu(const Tensor& x);
/// Multiplies negative values by `weight`, which holds one slope, or one for each channel of x [N, C, ...].
Tensor prelu(const Tensor& x, const Tensor& weight);
/// Computes x / (1 + |x|).
Tensor softsign(const Tensor& x);
/// Computes softmax(-x).
Tensor softmin(const Tensor& x, int64_t dim);
/// Clamps, with a gradient of 0 at the bounds.
Tensor hardtanh(const Tensor& x, double min_val = -1, double max_val = 1);
/// Puts `value` wherever x is at most `limit`.
Tensor threshold(const Tensor& x, double limit, double value);
/// Both put 0 wherever |x| is at most `lambda`. `softshrink` also moves the other values towards 0 by `lambda`.
Tensor hardshrink(const Tensor& x, double lambda = 0.5);
Tensor softshrink(const Tensor& x, double lambda = 0.5);
/// Computes x - tanh(x).
Tensor tanhshrink(const Tensor& x);

namespace detail {
Tensor composed_mish(const Tensor& x);
}  // namespace detail

/// Computes x tanh(softplus(x)). It is a template so that a program's own `mish`, as in examples/custom_kernel, is
/// preferred.
template <class = void>
Tensor mish(const Tensor& x) {
  return detail::composed_mish(x);
}

}  // namespace tessera
