#include "core/cuda/runtime/libraries.h"

namespace tessera::detail::cuda {

std::string describe_cudnn() { return "not in this build; convolution runs on plain kernels, many times slower"; }

bool has_cudnn() { return false; }
int64_t cudnn_version() { return 0; }

bool try_convolve(const Launch& /*work*/, ConvResult /*result*/, const op::ConvGeometry& /*geometry*/,
                  const Array& /*x*/, const Array& /*filter*/, const Array& /*y*/) {
  return false;
}

#define TESSERA_DECLINE(Name) \
  bool run_on_cudnn(const op::Name& /*args*/, const Launch& /*work*/) { return false; }
TESSERA_DECLINE(Pool2d)
TESSERA_DECLINE(Pool2dGrad)
TESSERA_DECLINE(BatchNorm)
TESSERA_DECLINE(BatchNormGrad)
#undef TESSERA_DECLINE

}  // namespace tessera::detail::cuda
