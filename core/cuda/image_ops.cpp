#include "core/cuda/direct.h"
#include "core/cuda/kernels.h"
#include "core/cuda/libraries.h"

namespace tessera::detail::cuda {

#define TESSERA_DEFINE_KERNEL(Name)                                    \
  void run(const op::Name& attributes, const Launch& work) {           \
    if (!run_on_cudnn(attributes, work)) run_direct(attributes, work); \
  }
TESSERA_CUDNN_OPS(TESSERA_DEFINE_KERNEL)
#undef TESSERA_DEFINE_KERNEL

}  // namespace tessera::detail::cuda
