#pragma once

// Code in core/portable/ is compiled for both the CPU and the GPU, so CPU tests check the logic of GPU kernels.
#ifdef __CUDACC__
#define TESSERA_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TESSERA_HOST_DEVICE [[gnu::always_inline]] inline
#endif
