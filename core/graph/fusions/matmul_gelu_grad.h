#pragma once

#include <cstddef>

#include "core/ops/ops.h"

namespace tessera::detail {
namespace op {

/// out = gelu_tanh_grad(a b, before). The operands are as in a Matmul with B = 1, and all but `sums` of type T.
struct MatmulGeluGrad {
  In a, b;
  In before;  ///< Rows, of out's shape.
  Out out;
  Out sums;  ///< Optional, A [N]: the sums of the columns of `out`.

  TESSERA_OPERATION(MatmulGeluGrad, a, b, before, out, sums)
  double flops() const { return product_flops(a, out); }
  void compose(const Composer& parts) const;
};

}  // namespace op

namespace graphs {

class Dataflow;

/// Matches at the activation's gradient.
void fuse_matmul_gelu_grad(Dataflow& flow, size_t step);
/// Matches at the sum of the columns of a MatmulGeluGrad's result.
void fuse_sums_into_matmul_gelu_grad(Dataflow& flow, size_t step);

}  // namespace graphs
}  // namespace tessera::detail
