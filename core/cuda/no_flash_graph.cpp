#include "core/cuda/flash_graph.h"
#include "core/cuda/libraries.h"

namespace tessera::detail::cuda {

std::string describe_cudnn_frontend() {
  return "not in this build; no flash attention, so attention is slower and keeps its whole score matrix";
}

std::unique_ptr<FlashGraph> build_flash_graph(const Launch& /*work*/, const op::AttentionRule& /*rule*/,
                                              const std::vector<Array>& /*arrays*/, bool /*deterministic*/) {
  return nullptr;
}

}  // namespace tessera::detail::cuda
