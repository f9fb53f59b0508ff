#pragma once

#include <cstddef>

#include "core/ops/ops.h"

// ReLU and the maximum of each 2 by 2 pixels, in images whose H and W are even. The forward pass notes each window's
// winner, so backward needs nothing of full size. Only a CPU's steps are rewritten to these.
namespace tessera::detail {
namespace op {

/// A winner is the place of a window's first maximum, from 0 to 3 in row-major order, or this if ReLU lets no gradient
/// through.
inline constexpr int no_winner = 4;

struct ReluPool {
  In x;
  Out y;
  Out winners;  ///< Like y.

  TESSERA_OPERATION(ReluPool, x, y, winners)
  static double flops() { return 0; }
  void compose(const Composer& parts) const;
};

struct ReluPoolGrad {
  In dy, winners;
  Out dx;

  TESSERA_OPERATION(ReluPoolGrad, dy, winners, dx)
  static double flops() { return 0; }
  void compose(const Composer& parts) const;
};

struct Conv2dReluPool {
  Conv2d conv;  ///< Its `y` gets the pooled result.
  Out winners;

  TESSERA_OPERATION(Conv2dReluPool, conv, winners)
  double flops() const { return 4 * conv.flops(); }
  void compose(const Composer& parts) const;
};

/// For a convolution whose input needs no gradient.
struct Conv2dReluPoolWeightGrad {
  Conv2dWeightGrad grad;  ///< Its `dy` is the gradient of the pooled result.
  In winners;

  TESSERA_OPERATION(Conv2dReluPoolWeightGrad, grad, winners)
  double flops() const { return 4 * grad.flops(); }
  void compose(const Composer& parts) const;
};

}  // namespace op

namespace graphs {

class Dataflow;

/// Matches at the ReluPool.
void fuse_conv_relu_pool(Dataflow& flow, size_t step);
/// Matches at the Conv2dWeightGrad.
void fuse_conv_relu_pool_weight_grad(Dataflow& flow, size_t step);

}  // namespace graphs
}  // namespace tessera::detail
