#pragma once

#include <algorithm>
#include <functional>

#include "core/array/array.h"
#include "core/cpu/scratch.h"
#include "core/cpu/widen.h"
#include "core/ops/ops.h"

namespace tessera::detail::cpu {

/// The arrays of a convolution. In a gradient's pass, each stands for its own gradient where the operation has that.
struct Convolution : op::ConvGeometry {
  Array x;
  Array weight;
  Array y;
  Array bias;  ///< Only in the forward pass, and optional there.
};

enum class ConvPass : uint8_t {
  forward,      ///< Writes y.
  input_grad,   ///< Writes x.
  weight_grad,  ///< Writes weight.
};

// Whether the two kernels below take a convolution of these sizes.
bool suits_winograd(const Convolution& conv);
bool suits_direct(ConvPass pass, const Convolution& conv);

// These two return false, having done nothing, for a convolution that they do not speed up.

/// For f32 3x3 kernels with stride 1 and many channels.
bool try_winograd(ConvPass pass, const Convolution& conv);
/// For few channels and filters, where unfolding patches would cost more than the arithmetic.
bool try_direct(ConvPass pass, const Convolution& conv);

/// Handles any convolution in f32 or f64, as matrix products with blocks of unfolded patches.
void convolve_patches(ConvPass pass, const Convolution& conv);

/// A dense copy of `source`, whose dimensions are put in `order`.
Array permuted_copy(const Array& source, const Shape& order);

/// Adds up the threads' partial gradients, each ordered by filter, kernel row, kernel column and channel, into
/// `weight`.
template <class T>
void sum_weight_grads(const Array& weight, const ThreadScratch<T>& partials, int threads) {
  T* total = partials[0];
  for (int part = 1; part < threads; ++part)
    std::transform(total, total + weight.numel(), partials[part], total, std::plus<>());
  const Shape unfolded{weight.size(0), weight.size(2), weight.size(3), weight.size(1)};
  copy_array(weight, Array::borrow(total, unfolded, dtype_of<T>()).permute({0, 3, 1, 2}));
}

}  // namespace tessera::detail::cpu
