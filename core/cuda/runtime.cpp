#include "core/cuda/runtime.h"

#include "core/fail.h"

namespace tessera::detail::cuda {

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would be blamed for it too.
  fail("{}: CUDA reports {} ({})", what, cudaGetErrorString(status), cudaGetErrorName(status));
}

int multiprocessor_count() {
  int device = 0;
  int count = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "cudaDeviceGetAttribute");
  return count;
}

}  // namespace tessera::detail::cuda
