#pragma once

#include <cstddef>

#include "core/ops/ops.h"

namespace tessera::detail {
namespace op {

/// A LayerNormGrad, with `addend` added to dx.
struct LayerNormGradAdd {
  In dy, x, weight, mean, rstd;
  ReusableIn addend;  ///< Optional.
  ReusingOut dx;
  Out dweight, dbias;
  Out sums;  ///< Optional, A [C]: the sums of the columns of dx.

  TESSERA_OPERATION(LayerNormGradAdd, dy, x, weight, mean, rstd, addend, dx, dweight, dbias, sums)
  static double flops() { return 0; }
  void compose(const Composer& parts) const;

  LayerNormGrad grad_into(const Array& target) const {
    return {.dy = dy,
            .x = x,
            .weight = weight,
            .mean = mean,
            .rstd = rstd,
            .dx = target,
            .dweight = dweight,
            .dbias = dbias};
  }
};

}  // namespace op

namespace graphs {

class Dataflow;

/// Matches at the LayerNormGrad.
void fuse_layer_norm_grad_add(Dataflow& flow, size_t step);
/// Matches at the sum of the columns of dx, with or without an addition.
void fuse_sums_into_layer_norm_grad(Dataflow& flow, size_t step);

}  // namespace graphs
}  // namespace tessera::detail
