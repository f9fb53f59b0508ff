// Stands in for libtessera_cuda.so. What that library leaves to cuBLAS and cuDNN goes to the CPU's matrix product and
// to the direct kernels.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <variant>

#include "core/cpu/kernels.h"
#include "core/cuda/direct.h"
#include "core/cuda/kernels.h"
#include "core/cuda/runtime.h"
#include "core/fail.h"
#include "core/host_backend.h"

namespace tessera::detail::cuda {
namespace {

struct RunKernel {
  const Launch& work;

  template <class Attributes>
  void operator()(const Attributes& attributes) const {
    if constexpr (requires { run_direct(attributes, work); }) {
      run_direct(attributes, work);
    } else {
      run(attributes, work);
    }
  }
  void operator()(const op::Matmul& matmul) const { cpu::run(matmul, work); }
  void operator()(const op::Custom& custom) const { custom.run(work); }
  void operator()(const op::Transfer& /*transfer*/) const {
    std::memcpy(work.outputs[0].data(), work.inputs[0].data(), work.inputs[0].nbytes());
  }
  void operator()(const op::Attention& /*attention*/) const { refuse(); }
  void operator()(const op::AttentionGrad& /*attention*/) const { refuse(); }

  void refuse() const { fail("{}: launched without asking whether the device supports it", name_of(work.op)); }
};

class EmulatedBackend final : public HostBackend {
 public:
  std::vector<std::pair<std::string, std::string>> describe() override {
    return {{"cuda:0", "not a GPU: the CUDA kernels, emulated on the CPU"}};
  }

  void* allocate(int /*device*/, size_t bytes) override {
    constexpr size_t largest_block = size_t{8} << 30U;
    constexpr size_t most_poisoned = size_t{64} << 20U;
    void* data = nullptr;
    if (bytes > largest_block || posix_memalign(&data, 512, bytes) != 0) return nullptr;
    // NaN in every floating dtype, to show up reads of what nothing wrote.
    return std::memset(data, 0xff, std::min(bytes, most_poisoned));
  }

  void free(int /*device*/, void* data) noexcept override { std::free(data); }

  bool supports(const Launch& /*work*/) override { return false; }

  void run(const Launch& work) override { std::visit(RunKernel{work}, work.op); }
};

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) fail("{}: {}", what, status);
}

/// An H100's, so that work is divided as it is there.
int multiprocessor_count() { return 132; }

extern "C" Backend* tessera_open_backend(std::string* /*why_not*/) {
  static auto* const backend = new EmulatedBackend;
  return backend;
}

}  // namespace tessera::detail::cuda
