#pragma once

#include <cstddef>

#include "core/ops/ops.h"

namespace tessera::detail {
namespace op {

/// sum = x + residual, and a LayerNorm of that sum.
struct AddLayerNorm {
  double eps = 1e-5;
  ReusableIn x, residual;
  In weight, bias;
  Out y, mean, rstd;
  ReusingOut sum;

  TESSERA_OPERATION(AddLayerNorm, eps, x, residual, weight, bias, y, mean, rstd, sum)
  static double flops() { return 0; }
  void compose(const Composer& parts) const;

  LayerNorm norm_of(const Array& input) const {
    return {.eps = eps, .x = input, .weight = weight, .bias = bias, .y = y, .mean = mean, .rstd = rstd};
  }
};

}  // namespace op

namespace graphs {

class Dataflow;

/// Matches at the LayerNorm.
void fuse_add_layer_norm(Dataflow& flow, size_t step);

}  // namespace graphs
}  // namespace tessera::detail
