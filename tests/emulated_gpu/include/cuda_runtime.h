#pragma once

// As much of CUDA C++ as the kernels in core/cuda/ use.

#include <bit>
#include <cstdint>
#include <cstring>

#include "cuda_runtime_api.h"
#include "tests/emulated_gpu/grid.h"

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
// One block runs at a time.
#define __shared__ static

inline constexpr const auto& gridDim = tessera::test::emulated::position.grid;
inline constexpr const auto& blockIdx = tessera::test::emulated::position.block;
inline constexpr const auto& threadIdx = tessera::test::emulated::position.thread;

using dim3 = tessera::test::emulated::Dim;

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return tessera::test::emulated::run_grid(config->gridDim, config->blockDim.x, [&] { kernel(arguments...); });
}

inline void __syncthreads() { tessera::test::emulated::barrier(); }

/// Always takes the whole warp.
template <class T>
T __shfl_xor_sync(unsigned /*mask*/, T value, unsigned lane_bits) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = tessera::test::emulated::exchange(bits, (threadIdx.x ^ lane_bits) % tessera::test::emulated::warp_size);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T atomicAdd(T* address, T value) {
  const T old = *address;
  *address = old + value;
  return old;
}

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return static_cast<uint32_t>((uint64_t{a} * b) >> 32U); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline int64_t __double_as_longlong(double value) { return std::bit_cast<int64_t>(value); }

// NOLINTEND(readability-identifier-naming)
