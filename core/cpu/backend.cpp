#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>

#include "core/cpu/baseline/eigenvectors.h"
#include "core/cpu/gemm/matmul.h"
#include "core/cpu/gemm/terms.h"
#include "core/cpu/kernels.h"
#include "core/cpu/onednn/onednn.h"
#include "core/dispatch/host_backend.h"
#include "core/errors/fail.h"
#include "core/graph/fusions/matmul_update.h"
#include "core/settings.h"

namespace tessera::detail {
namespace {

constexpr size_t alignment = 512;
constexpr size_t huge_page_bytes = size_t{2} << 20U;

#if defined(__AVX512F__)
constexpr const char* vector_instructions = "AVX-512";
#elif defined(__AVX2__)
constexpr const char* vector_instructions = "AVX2";
#elif defined(__AVX__)
constexpr const char* vector_instructions = "AVX";
#else
constexpr const char* vector_instructions = "128-bit";
#endif

const char* describe_bf16() {
  switch (cpu::onednn::bf16_instructions()) {
    case cpu::onednn::Bf16Instructions::amx:
      return "native, with AMX through oneDNN";
    case cpu::onednn::Bf16Instructions::avx512:
      return cpu::multiplies_pairs() ? "native, with AVX512-BF16" : "native, with AVX512-BF16 through oneDNN";
    case cpu::onednn::Bf16Instructions::none:
      break;
  }
  return "widened to f32; native products need oneDNN, and AVX512-BF16 or AMX";
}

class CpuBackend final : public HostBackend {
 public:
  void* allocate(int /*device*/, size_t bytes) override {
    const bool huge = bytes >= huge_page_bytes;
    void* data = nullptr;
    if (posix_memalign(&data, huge ? huge_page_bytes : alignment, bytes) != 0) return nullptr;
    // Only advice: where the system declines it, the memory is merely slower to touch.
    if (huge) madvise(data, bytes, MADV_HUGEPAGE);
    return data;
  }

  void free(int /*device*/, void* data) noexcept override { std::free(data); }

  void discard(int /*device*/, std::span<std::byte> unused) noexcept override {
    const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    void* first = unused.data();
    size_t bytes = unused.size();
    if (std::align(page, page, first, bytes) != nullptr) madvise(first, bytes / page * page, MADV_DONTNEED);
  }

  std::vector<std::pair<std::string, std::string>> describe() override {
    return {{"CPU threads", std::to_string(get_num_threads())},
            {"CPU vectors", vector_instructions},
            {"CPU bf16", describe_bf16()},
            {"Eigen", cpu::eigen_version()},
            {"oneDNN", cpu::onednn::describe()}};
  }

  bool supports(const Launch& work) override {
    // Its composed form would need scratch memory for the gradient.
    const auto* update = work.op.as<op::MatmulUpdate>();
    return update == nullptr || cpu::takes_epilogue(update->product);
  }

  void run(const Launch& work) override {
    const KernelTable::Kernel kernel = cpu::kernels().find(work.op);
    if (kernel == nullptr || !kernel(work)) run_without_kernel(*this, work);
  }
};

}  // namespace

KernelTable& cpu::kernels() {
  static KernelTable& table = *[] {
    auto* made = new KernelTable;
#define TESSERA_ADD_KERNEL(Name) made->add<op::Name, run>();
    TESSERA_KERNEL_OPS(TESSERA_ADD_KERNEL)
#undef TESSERA_ADD_KERNEL
    return made;
  }();
  return table;
}

/// A cpu::OpenModule.
extern "C" Backend* tessera_open_cpu(bool only_avx2) {
  if (only_avx2) cpu::onednn::limit_to_avx2();
  static auto* const backend = new CpuBackend;
  return backend;
}

}  // namespace tessera::detail
