#pragma once

#include <cuda_runtime_api.h>

#include "core/dispatch/launch.h"

namespace tessera::detail::cuda {

/// Throws an Error that names `what`, unless `status` is success.
void check(cudaError_t status, const char* what);

inline cudaStream_t stream_of(const Launch& work) { return static_cast<cudaStream_t>(work.stream.native_handle()); }

/// Of the current device, which the backend has set by the time a kernel runs.
int multiprocessor_count();
/// Likewise, without its dot: 90 for an H100.
int compute_capability();

std::string describe_device(int device);

}  // namespace tessera::detail::cuda
