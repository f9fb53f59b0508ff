#pragma once

#include <dlfcn.h>

#include <array>

#include "core/cuda/cudnn/cudnn_call.h"
#include "core/errors/fail.h"
#include "tests/support/test.h"

// GPUs described to the real cuDNN, which then says what it would run on them without there being one.
namespace tessera::test {

struct Gpu {
  const char* name;
  int compute_capability;
  int multiprocessors;
  int threads_per_multiprocessor;
  int blocks_per_multiprocessor;
  int shared_kib;  ///< The most that a block can ask for.
  int64_t cache_mib;

  detail::cuda::CudnnTarget target() const {
    return {.properties = detail::text(
                R"({{"deviceName": "{}", "deviceVer": {}, "driverVer": 13000, "cudaDeviceId": 0, "pciDeviceId": 0,
      "isTccDriver": 0, "supportCoopLaunch": 1, "multiProcessorCount": {}, "warpSize": 32, "maxThreadsPerSM": {},
      "maxCtasPerSM": {}, "maxThreadsPerBlock": 1024, "maxBlockSize": [1024, 1024, 64],
      "maxGridSize": [2147483647, 65535, 65535], "regsPerBlock": 65536, "maxRegistersPerSM": 65536,
      "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": {}, "reservedSharedMemoryPerBlock": 1024,
      "l2CacheSize": {}, "totalGlobalMem": 24000000000, "smClockRateKHz": 1980000, "memClockRateKHz": 2619000}})",
                name, 10 * compute_capability, multiprocessors, threads_per_multiprocessor, blocks_per_multiprocessor,
                shared_kib << 10, cache_mib << 20),
            .compute_capability = compute_capability};
  }
};

inline constexpr Gpu a100{"NVIDIA A100-SXM4-80GB", 80, 108, 2048, 32, 163, 40};
inline constexpr Gpu h100{"NVIDIA H100 80GB HBM3", 90, 132, 2048, 32, 227, 50};
inline constexpr std::array gpus{a100, Gpu{"NVIDIA GeForce RTX 4090", 89, 128, 1536, 24, 99, 72}, h100,
                                 Gpu{"NVIDIA B200", 100, 148, 2048, 32, 227, 126},
                                 Gpu{"NVIDIA GeForce RTX 5090", 120, 170, 1536, 24, 99, 96}};

inline void prepare_to_plan_without_gpu() {
  if (cudnnGetVersion() < 91900) SKIP("planning without a GPU is checked with cuDNN 9.19 or later");
  // Engines that are compiled at run time are offered only if a driver library loads, and the toolkit's stub will do.
  if (dlopen("libcuda.so.1", RTLD_LAZY) == nullptr && dlopen(TESSERA_DRIVER_STUB, RTLD_LAZY) == nullptr) {
    SKIP("needs the NVIDIA driver or the toolkit's stub of it");
  }
}

}  // namespace tessera::test
