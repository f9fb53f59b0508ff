// Launches, and CUDA's entry points for kernels that were compiled at run time.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "tests/simulated_gpu/cudart/devices.h"
#include "tests/simulated_gpu/cudart/streams.h"
#include "tests/simulated_gpu/simulator.h"

namespace tessera::test::simulated {
namespace {

/// What nvrtc.cpp adds to a kernel's source, under the name `simulated_kernel`.
struct HostKernel {
  int parameters;  ///< All are addresses.
  void (*run)(void** values, unsigned blocks, unsigned threads);
};

struct Description {
  std::string name = "a kernel";
  std::vector<Extent> tensors;
};
thread_local Description description;

size_t bytes_given(std::span<const std::byte> arguments) {
  std::vector<uintptr_t> words(arguments.size() / sizeof(uintptr_t));
  std::memcpy(words.data(), arguments.data(), words.size() * sizeof(uintptr_t));
  size_t bytes = 0;
  for (const Extent& tensor : description.tensors) {
    if (std::ranges::any_of(words, [&](uintptr_t word) { return word - tensor.address < tensor.span; })) {
      bytes += tensor.bytes;
    }
  }
  return bytes;
}

/// Loading a kernel on its first use may wait for the whole device.
bool waits_for_device(const void* code, int device) {
  static auto& loaded = *new std::set<std::pair<const void*, int>>;
  const bool is_first = loaded.emplace(code, device).second;
  const bool waits = settings().waits == Settings::Waits::always ||
                     (settings().waits == Settings::Waits::some && is_first && Scheduler::instance().flip_coin());
  return waits && !any_captures(device);
}

}  // namespace

void describe_launches(std::string name, std::vector<Extent> tensors) {
  description = {std::move(name), std::move(tensors)};
}

cudaError_t launch(const void* code, cudaStream_t handle, std::span<const std::byte> arguments,
                   std::function<void()> run) {
  auto lock = lock_runtime();
  const int device = current_device();
  const auto stream = find_stream(handle, device);
  if (stream == nullptr || stream->device != device) return noted(cudaErrorInvalidResourceHandle);
  if (waits_for_device(code, device)) Scheduler::instance().wait_for_device(lock, device);
  if (settings().only_counts) return submit(lock, stream, {description.name, bytes_given(arguments), nullptr});
  return submit(lock, stream, {description.name, 0, std::move(run)});
}

cudaError_t launch_collective(int device, cudaStream_t handle, std::function<void(std::function<void()>)> start) {
  auto lock = lock_runtime();
  const auto stream = find_stream(handle, device);
  if (stream == nullptr || stream->device != device) return cudaErrorInvalidResourceHandle;
  if (stream->capture != nullptr) fatal("capturing a collective is not simulated");
  Scheduler::instance().submit(lock, stream, {.name = description.name, .start = std::move(start)});
  return cudaSuccess;
}

}  // namespace tessera::test::simulated

using namespace tessera::test::simulated;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): CUDA's names are in another style.

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code, cudaJitOption* /*jit_options*/,
                                void** /*jit_values*/, unsigned /*jit_count*/, cudaLibraryOption* /*options*/,
                                void** /*values*/, unsigned /*count*/) {
  HostCodeHeader header{};
  std::memcpy(&header, code, sizeof(header));
  // The file stays open, since the loader would take another one under the same path for this library.
  const int file = memfd_create("simulated kernel", MFD_CLOEXEC);
  const auto size = static_cast<ssize_t>(header.library_bytes);
  if (write(file, static_cast<const char*>(code) + sizeof(header), size) != size) fatal("cannot load a kernel");
  *library = static_cast<cudaLibrary_t>(dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW));
  if (*library == nullptr) fatal(dlerror());
  return cudaSuccess;
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  *kernel = static_cast<cudaKernel_t>(dlsym(library, "simulated_kernel"));
  return noted(dlsym(library, name) == nullptr ? cudaErrorInvalidValue : cudaSuccess);
}

cudaError_t cudaLaunchKernel(const void* code, dim3 grid, dim3 block, void** arguments, size_t /*shared_bytes*/,
                             cudaStream_t stream) {
  if (grid.x == 0 || block.x == 0) return noted(cudaErrorInvalidConfiguration);
  const auto* kernel = static_cast<const HostKernel*>(code);
  std::vector<void*> values(kernel->parameters);
  for (size_t i = 0; i < values.size(); ++i) values[i] = *static_cast<void**>(arguments[i]);
  return launch(code, stream, std::as_bytes(std::span(values)), [=] {
    std::vector<void*> resolved = values;
    resolve_all(std::as_writable_bytes(std::span(resolved)));
    kernel->run(resolved.data(), grid.x, block.x);
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)

// NOLINTNEXTLINE(readability-identifier-naming): code from nvcc calls this before `main`.
extern "C" void** __cudaRegisterFatBinary(void* /*binary*/) {
  fatal("this program holds kernels that nvcc compiled, and only a GPU can run those");
}
