#pragma once

// As much of CUDA C++ as the kernels in core/cuda/ use.

// CUDA's own headers leave these alone where they are defined already.
#define __global__
#define __device__
#define __host__
#define __grid_constant__
// One block runs at a time.
#define __shared__ static

#include <cuda_runtime_api.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <tuple>

#include "tests/simulated_gpu/cudart/grid.h"
#include "tests/simulated_gpu/describe_launches.h"

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.

#undef __launch_bounds__
#define __noinline__
#define __launch_bounds__(...)

inline constexpr const auto& gridDim = tessera::test::simulated::position.grid;
inline constexpr const auto& blockIdx = tessera::test::simulated::position.block;
inline constexpr const auto& threadIdx = tessera::test::simulated::position.thread;

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  namespace simulated = tessera::test::simulated;
  static_assert((sizeof(Parameters) + ... + 0) <= 32764, "CUDA's limit for a kernel's parameters");
  if (const cudaError_t status = simulated::check_grid(config->gridDim, config->blockDim)) return status;
  // On cleared memory, so that no padding between the arguments holds a stale address that would be counted.
  using Tuple = std::tuple<Parameters...>;
  alignas(Tuple) std::byte memory[sizeof(Tuple)]{};
  const Tuple& given = *new (memory) Tuple(arguments...);
  const auto run = [kernel, given, grid = config->gridDim, threads = config->blockDim.x] {
    Tuple resolved = given;
    simulated::resolve_all(std::as_writable_bytes(std::span(&resolved, 1)));
    simulated::run_grid(grid, threads, [&] { std::apply(kernel, resolved); });
  };
  return simulated::launch(reinterpret_cast<const void*>(kernel), config->stream, std::as_bytes(std::span(&given, 1)),
                           run);
}

inline void __syncthreads() { tessera::test::simulated::barrier(); }

/// Always takes the whole warp.
template <class T>
T __shfl_xor_sync(unsigned /*mask*/, T value, unsigned lane_bits) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = tessera::test::simulated::exchange(bits, (threadIdx.x ^ lane_bits) % tessera::test::simulated::warp_size);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T atomicAdd(T* address, T value) {
  const T old = *address;
  *address = old + value;
  return old;
}

/// Leaps ahead, so that a kernel which waits for it ends at once.
inline int64_t clock64() {
  static thread_local int64_t cycles = 0;
  return cycles += 1 << 24;
}

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return static_cast<uint32_t>((uint64_t{a} * b) >> 32U); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline int64_t __double_as_longlong(double value) { return std::bit_cast<int64_t>(value); }

// NOLINTEND(readability-identifier-naming)
