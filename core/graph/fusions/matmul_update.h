#pragma once

#include <cstddef>

#include "core/ops/ops.h"

namespace tessera::detail {
namespace op {

/// A product that is a weight's gradient, and the optimizer's update of that weight. On a CPU, the update's memory
/// traffic then overlaps the product's arithmetic, and a gradient that nothing else reads is never stored.
struct MatmulUpdate {
  Matmul product;  ///< With B = 1 and an output of type A, which is optional unless it accumulates.
  Out sums;        ///< Optional, as in MatmulAndSums.
  bool is_adam = false;
  SgdRule sgd;
  AdamRule adam;
  UpdateOperands update;  ///< Of one parameter, whose gradient is undefined.

  TESSERA_OPERATION(MatmulUpdate, product, sums, is_adam, sgd, adam, update)
  double flops() const;
  void compose(const Composer& parts) const;
};

}  // namespace op

namespace graphs {

class Dataflow;

/// Matches at an update of one parameter.
void fuse_matmul_update(Dataflow& flow, size_t step);

}  // namespace graphs
}  // namespace tessera::detail
