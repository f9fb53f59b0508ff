#pragma once

#include <memory>
#include <vector>

#include "core/launch.h"

namespace tessera::detail::cuda {

/// The arrays of flash attention, in this order. The forward pass has those up to logsumexp.
enum FlashArray : uint8_t {
  flash_q,
  flash_k,
  flash_v,
  flash_out,
  flash_logsumexp,
  flash_dout,
  flash_dq,
  flash_dk,
  flash_dv
};

/// One pass of cuDNN's flash attention, planned for fixed shapes and strides.
class FlashGraph {
 public:
  virtual ~FlashGraph() = default;
  /// The arrays are laid out as those that the graph was built for.
  virtual void run(const Launch& work, const std::vector<Array>& arrays) = 0;
};

/// Plans the forward pass or, given all the arrays, the backward one. They have rank 4 and need hold no memory.
/// Null where cuDNN has no engine.
std::unique_ptr<FlashGraph> build_flash_graph(const Launch& work, const op::AttentionRule& rule,
                                              const std::vector<Array>& arrays, bool deterministic);

}  // namespace tessera::detail::cuda
