#pragma once

#include <cstddef>
#include <optional>

#include "core/ops/ops.h"

namespace tessera::detail {
namespace op {

/// What follows a BatchNorm in training.
struct NormTail {
  Fn activation = Fn::relu;  ///< One that has a `slope_of`.
  bool pools = false;        ///< Then the maximum of each 2 by 2 pixels. H and W are even.

  TESSERA_FIELDS(activation, pools)
};

/// For an activation that a NormTail allows: the function of the gradient and the activation's input.
constexpr std::optional<Fn> slope_of(Fn activation) {
  switch (activation) {
    case Fn::relu:
      return Fn::relu_grad;
    case Fn::gelu:
      return Fn::gelu_grad;
    case Fn::gelu_tanh:
      return Fn::gelu_tanh_grad;
    case Fn::silu:
      return Fn::silu_grad;
    default:
      return std::nullopt;
  }
}

struct BatchNormTail {
  NormTail tail;
  BatchNorm norm;  ///< Its `y` gets the tail's result.
  In residual;     ///< Optional, and added to that result.

  TESSERA_OPERATION(BatchNormTail, tail, norm, residual)
  static double flops() { return 0; }
  void compose(const Composer& parts) const;
};

/// It computes the tail again from x, so the forward pass need not keep what lies between its parts.
struct BatchNormTailGrad {
  NormTail tail;
  BatchNormGrad grad;  ///< Its `dy` is the gradient of the tail's result.
  In bias;             ///< Optional.
  In addend;           ///< Optional, and added to `dy` first.

  TESSERA_OPERATION(BatchNormTailGrad, tail, grad, bias, addend)
  static double flops() { return 0; }
  void compose(const Composer& parts) const;
};

}  // namespace op

namespace graphs {

class Dataflow;

/// Matches at the BatchNorm.
void fuse_batch_norm_tail(Dataflow& flow, size_t step);
/// Matches at the BatchNormGrad. The forward pass must not have been fused yet.
void fuse_batch_norm_tail_grad(Dataflow& flow, size_t step);

}  // namespace graphs
}  // namespace tessera::detail
