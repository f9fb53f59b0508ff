#pragma once

#include <cstddef>

#include "core/ops/ops.h"

namespace tessera::detail {
namespace op {

/// before = a b + bias, and out = activation(before). The operands are as in a Matmul with B = 1, and all of type T.
struct MatmulActivation {
  Fn activation = Fn::relu;  ///< relu, without `before`, or gelu_tanh.
  In a, b, bias;
  Out out;
  Out before;  ///< Optional.

  TESSERA_OPERATION(MatmulActivation, activation, a, b, bias, out, before)
  double flops() const { return product_flops(a, out); }
  void compose(const Composer& parts) const;
};

}  // namespace op

namespace graphs {

class Dataflow;

/// Matches at the activation.
void fuse_matmul_activation(Dataflow& flow, size_t step);

}  // namespace graphs
}  // namespace tessera::detail
