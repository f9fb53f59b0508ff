// Stands in for libtessera_cuda.so. What that library leaves to cuBLAS, NVRTC and cuDNN goes to the CPU's matrix
// product and fused maps, and to the direct kernels.

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <variant>

#include "core/cpu/kernels.h"
#include "core/cuda/direct.h"
#include "core/cuda/kernels.h"
#include "core/cuda/runtime.h"
#include "core/fail.h"
#include "core/graph/composed.h"
#include "core/host_backend.h"
#include "core/storage.h"

namespace tessera::detail::cuda {
namespace {

struct RunKernel {
  Backend& backend;
  const Launch& work;

  template <class Attributes>
  void operator()(const Attributes& attributes) const {
    if constexpr (requires { run_direct(attributes, work); }) {
      run_direct(attributes, work);
    } else {
      run(attributes, work);
    }
  }
  template <graphs::Composable Attributes>
  void operator()(const Attributes& attributes) const {
    using std::is_same_v;
    if constexpr (!is_same_v<Attributes, op::MatmulActivation> && !is_same_v<Attributes, op::MatmulGeluGrad> &&
                  !is_same_v<Attributes, op::MatmulAndSums>) {
      if (try_run(attributes, work)) return;
    }
    graphs::run_composed(backend, work);
  }
  void operator()(const op::FusedMap& fused) const { cpu::run(fused, work); }
  void operator()(const op::Matmul& matmul) const { cpu::run(matmul, work); }
  void operator()(const op::Custom& custom) const { custom.run(work); }
  void operator()(const op::Transfer& /*transfer*/) const {
    std::memcpy(work.outputs[0].data(), work.inputs[0].data(), work.inputs[0].nbytes());
  }
  void operator()(const op::Attention& /*attention*/) const { refuse(); }
  void operator()(const op::AttentionGrad& /*attention*/) const { refuse(); }

  void refuse() const { fail("{}: launched without asking whether the device supports it", name_of(work.op)); }
};

/// Like a CUDA graph, it keeps the addresses that the arrays had when they were captured.
class EmulatedCapture final : public Capture {
 public:
  EmulatedCapture(Backend& backend, std::span<const Launch> launches)
      : backend_(backend), launches_(launches.begin(), launches.end()) {
    for (Launch& work : launches_) {
      for (auto* arrays : {&work.inputs, &work.outputs}) std::ranges::for_each(*arrays, pin);
    }
  }

  void replay(void* /*stream*/) override {
    for (const Launch& work : launches_) backend_.run(work);
  }

 private:
  static void pin(Array& array) {
    if (!array.defined()) return;
    const Storage& now = *array.storage();
    array = {std::make_shared<Storage>(now.data(), now.bytes(), now.device(), nullptr), array.dtype(), array.shape(),
             array.strides(), array.offset()};
  }

  Backend& backend_;
  std::vector<Launch> launches_;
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

  bool supports(const Launch& work) override { return !holds_any_of<op::Attention>(work.op); }

  void run(const Launch& work) override { std::visit(RunKernel{*this, work}, work.op); }

  std::unique_ptr<Capture> capture(std::span<const Launch> launches) override {
    return std::make_unique<EmulatedCapture>(*this, launches);
  }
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
