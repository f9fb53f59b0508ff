#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "core/cuda/runtime/runtime.h"

namespace tessera::detail::cuda {

inline constexpr int warp_size = 32;
/// Every kernel runs in one-dimensional blocks of this many threads.
inline constexpr int block_size = 256;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// The least power of two that is at least `count`, but at most `limit`.
constexpr int power_of_two_for(int64_t count, int limit) {
  int power = 1;
  while (power < count && power < limit) power *= 2;
  return power;
}

struct Grid {
  int64_t x;
  int64_t y = 1;
};

/// A block for each `block_size` items. A grid holds 2^39 threads, so kernels need no loop over their items.
constexpr Grid grid_for(int64_t items) { return {ceil_div(items, block_size)}; }

__device__ __forceinline__ int64_t thread_index() { return int64_t{blockIdx.x} * block_size + threadIdx.x; }

/// Stands in for the <<<>>> syntax, so that a host compiler can build the kernels for tests/simulated_gpu.
template <class... Parameters>
void launch_kernel(void (*kernel)(Parameters...), Grid grid, const Launch& work,
                   const std::type_identity_t<Parameters>&... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y));
  config.blockDim = dim3(block_size);
  config.stream = stream_of(work);
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (status != cudaSuccess) check(status, work.op.name().c_str());
}

/// Temporary memory. The allocator hands it out again only to later work on the same stream.
inline Array scratch(const Launch& work, const Shape& shape, DType dtype) {
  return Array::empty(shape, dtype, work.stream.device());
}

}  // namespace tessera::detail::cuda
