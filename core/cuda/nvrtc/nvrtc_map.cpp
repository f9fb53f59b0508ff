#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "core/cuda/kernels.h"
#include "core/cuda/nvrtc/nvrtc_compile.h"
#include "core/cuda/runtime/libraries.h"
#include "core/cuda/runtime/runtime.h"
#include "core/graph/map_source.h"

namespace tessera::detail::cuda {
namespace {

constexpr int64_t block_size = 256;

struct Loaded {
  std::string code;  ///< CUDA loads it only when the kernel first runs.
  cudaKernel_t kernel = nullptr;
};

/// Kernels are never unloaded, as a captured graph may use them.
cudaKernel_t kernel_for(const std::string& source) {
  static auto& mutex = *new std::mutex;
  static auto& kernels = *new std::map<std::pair<int, std::string>, Loaded>;
  const int architecture = compute_capability();
  const std::lock_guard lock(mutex);
  Loaded& loaded = kernels[{architecture, source}];
  if (loaded.kernel != nullptr) return loaded.kernel;
  loaded.code = compile_map(source, architecture, KernelCache::of_user());
  cudaLibrary_t library = nullptr;
  const char* const what = "loading a fused kernel";
  check(cudaLibraryLoadData(&library, loaded.code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0), what);
  check(cudaLibraryGetKernel(&loaded.kernel, library, "fused_map"), what);
  return loaded.kernel;
}

}  // namespace

bool can_compile_maps() { return true; }

void run(const op::FusedMap& args, const Launch& work) {
  const graphs::MapSource source = graphs::map_source(args);
  std::vector<void*> addresses;
  for (const Array& array : args.arrays()) addresses.push_back(array.data());
  std::vector<void*> arguments(addresses.size());
  std::ranges::transform(addresses, arguments.begin(), [](void*& address) { return static_cast<void*>(&address); });
  const dim3 grid(static_cast<unsigned>((source.threads + block_size - 1) / block_size));
  check(cudaLaunchKernel(kernel_for(source.text), grid, dim3(block_size), arguments.data(), 0, stream_of(work)),
        "a fused kernel");
}

}  // namespace tessera::detail::cuda
