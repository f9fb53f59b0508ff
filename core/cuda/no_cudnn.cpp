#include "core/cuda/libraries.h"

namespace tessera::detail::cuda {

std::string describe_cudnn() { return "not in this build; convolution runs on plain kernels, many times slower"; }

#define TESSERA_DECLINE(Name) \
  bool run_on_cudnn(const op::Name& /*attributes*/, const Launch& /*work*/) { return false; }
TESSERA_CUDNN_OPS(TESSERA_DECLINE)
#undef TESSERA_DECLINE

}  // namespace tessera::detail::cuda
