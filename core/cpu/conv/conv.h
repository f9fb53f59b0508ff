#pragma once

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
  /// Only for the direct kernels, and optional there. With them, `y` is the result of an op::ReluPool.
  Array winners;

  /// Before any pooling.
  Size2 output_size() const {
    const int64_t factor = winners.defined() ? 2 : 1;
    return {factor * y.size(2), factor * y.size(3)};
  }
};

enum class ConvPass : uint8_t {
  forward,      ///< Writes y.
  input_grad,   ///< Writes x.
  weight_grad,  ///< Writes weight.
};

/// A direct convolution with more filters than this needs small weights.
inline constexpr int64_t few_filters = 32;

constexpr bool computes_in_f32(DType dtype) { return compute_type(dtype) == DType::f32; }

/// For 3x3 kernels with stride 1 and many channels.
bool suits_winograd(const Convolution& conv);
/// For few channels and filters, where unfolding patches would cost more than the arithmetic.
bool suits_direct(const Convolution& conv);

// These two take f32 and 16-bit arrays. They return false, having done nothing, for what they do not speed up.
bool try_winograd(ConvPass pass, const Convolution& conv);
/// For the forward pass and the input's gradient, with enough images to fill vectors.
bool try_batched_direct(ConvPass pass, const Convolution& conv);

// These two need `suits_direct`.
/// For f32 and f64, and any number of images.
void direct_forward(const Convolution& conv);
/// For any dtype. `dbias` is optional.
void direct_weight_grad(const Convolution& conv, const Array& dbias);

/// Handles any convolution in f32 or f64, as matrix products with blocks of unfolded patches.
void convolve_patches(ConvPass pass, const Convolution& conv);

/// A dense copy of `source`, whose dimensions are put in `order`.
Array permuted_copy(const Array& source, const Shape& order);

}  // namespace tessera::detail::cpu
