#include "core/cuda/runtime/runtime.h"

#include "core/errors/fail.h"

namespace tessera::detail::cuda {
namespace {

int attribute_of_device(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  check(cudaDeviceGetAttribute(&value, attribute, device), "cudaDeviceGetAttribute");
  return value;
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would be blamed for it too.
  fail("{}: CUDA reports {} ({})", what, cudaGetErrorString(status), cudaGetErrorName(status));
}

int multiprocessor_count() { return attribute_of_device(cudaDevAttrMultiProcessorCount); }

int compute_capability() {
  return 10 * attribute_of_device(cudaDevAttrComputeCapabilityMajor) +
         attribute_of_device(cudaDevAttrComputeCapabilityMinor);
}

std::string describe_device(int device) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "cudaGetDeviceProperties");
  return text("{}, {:.1f} GiB, compute capability {}.{}", std::string(properties.name),
              static_cast<double>(properties.totalGlobalMem) / (1 << 30), properties.major, properties.minor);
}

}  // namespace tessera::detail::cuda
