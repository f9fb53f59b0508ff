#include "core/cuda/kernels.h"
#include "core/cuda/runtime/libraries.h"
#include "core/errors/fail.h"

namespace tessera::detail::cuda {

std::string describe_nvrtc() { return "not in this build, so graph mode leaves elementwise operations unfused"; }

bool can_compile_maps() { return false; }

void run(const op::FusedMap& /*args*/, const Launch& work) {
  fail("{}: launched without asking whether the device supports it", work.op.name());
}

}  // namespace tessera::detail::cuda
