#pragma once

#include <cstddef>

#include "core/ops/ops.h"

namespace tessera::detail {
namespace op {

/// dx = slope(dy, x), and the sums of its columns. Those are the gradient of the bias of the layer that made x.
struct ActivationGradAndSums {
  Fn slope = Fn::relu_grad;  ///< relu_grad, gelu_grad, gelu_tanh_grad or silu_grad.
  ReusableIn dy, x;          ///< Rows [R, C].
  ReusingOut dx;
  Out sums;  ///< A [C].

  TESSERA_OPERATION(ActivationGradAndSums, slope, dy, x, dx, sums)
  static double flops() { return 0; }
  void compose(const Composer& parts) const;
};

}  // namespace op

namespace graphs {

class Dataflow;

/// Matches at the sum.
void fuse_activation_grad_and_sums(Dataflow& flow, size_t step);

}  // namespace graphs
}  // namespace tessera::detail
