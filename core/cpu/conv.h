#pragma once

#include "core/array.h"
#include "core/ops.h"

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

/// Handles any convolution in f32 or f64, as matrix products with blocks of unfolded patches.
void convolve_patches(ConvPass pass, const Convolution& conv);

}  // namespace tessera::detail::cpu
