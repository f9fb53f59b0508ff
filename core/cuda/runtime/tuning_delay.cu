#include "core/cuda/kernels/launch_kernel.cuh"
#include "core/cuda/runtime/tuning.h"

namespace tessera::detail::cuda {
namespace {

/// Above the clock rate of any supported GPU, so that a delay is never short.
constexpr double cycles_per_second = 3e9;

__global__ void delay_kernel(int64_t cycles) {
  if (threadIdx.x != 0) return;
  const int64_t start = clock64();
  while (clock64() - start < cycles) {
  }
}

}  // namespace

void delay_stream(const Launch& work, double seconds) {
  launch_kernel(delay_kernel, {1}, work, static_cast<int64_t>(seconds * cycles_per_second));
}

}  // namespace tessera::detail::cuda
