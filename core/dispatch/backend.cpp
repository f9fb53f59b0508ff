#include "core/dispatch/backend.h"

#include <dlfcn.h>

#include <cstdlib>

#include "core/dispatch/host_backend.h"
#include "core/dispatch/shared_library.h"
#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

struct LoadedBackend {
  Backend* backend = nullptr;
  std::string why_not;
};

LoadedBackend load_cuda() {
  LoadedBackend loaded;
  const char* replacement = std::getenv("TESSERA_CUDA_BACKEND");
  // Looking for the driver first spares machines without one the cost of loading the CUDA libraries.
  if (replacement == nullptr && dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL) == nullptr) {
    loaded.why_not = "no NVIDIA driver is installed (libcuda.so.1 was not found)";
    return loaded;
  }
  void* open =
      load_symbol(replacement != nullptr ? replacement : "libtessera_cuda.so", open_backend_symbol, loaded.why_not);
  if (open != nullptr) loaded.backend = reinterpret_cast<OpenBackend>(open)(&loaded.why_not);
  return loaded;
}

}  // namespace

Backend* find_backend(DeviceType type, std::string* why_not) {
  if (type == DeviceType::cpu) return &cpu_backend();
  if (type == DeviceType::meta) return &meta_backend();
  static const LoadedBackend& cuda = *new LoadedBackend(load_cuda());
  if (why_not != nullptr) *why_not = cuda.why_not;
  return cuda.backend;
}

Backend& backend_for(Device device) {
  Backend* backend = find_backend(device.type());
  if (backend == nullptr) {
    std::string why_not;
    find_backend(device.type(), &why_not);
    fail("device: {} is not available: {}", device, why_not);
  }
  if (device.index() != 0 && (device.index() < 0 || device.index() >= backend->device_count())) {
    fail("device: {} does not exist; this machine has {} GPUs", device, backend->device_count());
  }
  return *backend;
}

}  // namespace tessera::detail
