#pragma once

#include <cstddef>

#include "core/ops/ops.h"

namespace tessera::detail {
namespace op {

/// A product and the sums of the rows of its `a`, which are the gradients of a linear layer's weight and bias.
struct MatmulAndSums {
  Matmul product;  ///< With B = 1, no bias, and an output of type A.
  Out sums;        ///< Dense A [M].

  TESSERA_OPERATION(MatmulAndSums, product, sums)
  double flops() const { return product.flops(); }
  void compose(const Composer& parts) const;
};

}  // namespace op

namespace graphs {

class Dataflow;

/// Matches at the product.
void fuse_matmul_and_sums(Dataflow& flow, size_t step);

}  // namespace graphs
}  // namespace tessera::detail
