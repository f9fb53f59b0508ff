#include <algorithm>
#include <stdexcept>

#include "mish.h"

namespace {

constexpr int threads = 256;

__global__ void mish_kernel(const float* x, const float* grad, float* out, int64_t count) {
  const int64_t stride = int64_t{gridDim.x} * threads;
  for (int64_t i = int64_t{blockIdx.x} * threads + threadIdx.x; i < count; i += stride) out[i] = mish_at(x, grad, i);
}

}  // namespace

void launch_mish(const float* x, const float* grad, float* out, int64_t count, void* stream) {
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(count / threads + 1, 4096));
  mish_kernel<<<blocks, threads, 0, static_cast<cudaStream_t>(stream)>>>(x, grad, out, count);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess)
    throw std::runtime_error(cudaGetErrorString(error));
}
