#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace tessera::test::simulated {

int64_t number_from(const char* variable, int64_t otherwise);

/// This thread's device, on which the process then has a context. CUDA makes one in nearly every call.
int current_device();
bool is_device(int device);
bool has_peer_access(int device, int peer);

/// Keeps a failure for cudaGetLastError, and returns `status`.
cudaError_t noted(cudaError_t status);

}  // namespace tessera::test::simulated
