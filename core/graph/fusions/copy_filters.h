#pragma once

#include <vector>

#include "core/ops/ops.h"

namespace tessera::detail {
namespace op {

/// Copies many filters' gradients from cuDNN's layout to that of the weights.
struct CopyFilters {
  struct Copy {
    In filter;  ///< Channels-last [O, C, KH, KW], in 16 or 32 bits.
    Out rows;   ///< f32.

    TESSERA_FIELDS(filter, rows)
  };

  std::vector<Copy> copies;

  TESSERA_OPERATION(CopyFilters, copies)
  static double flops() { return 0; }
  void compose(const Composer& parts) const;
};

}  // namespace op

namespace graphs {

class Dataflow;

/// Has one launch make the copies of filters' gradients that `lower_convolutions` added.
void batch_filter_copies(Dataflow& flow);

}  // namespace graphs
}  // namespace tessera::detail
