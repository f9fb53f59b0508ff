#include "core/cpu/baseline/modules.h"

#ifdef TESSERA_CPU_DISPATCH
#include <cpuid.h>
#endif

#include <cstdlib>
#include <string>

#include "core/dispatch/shared_library.h"
#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

#ifdef TESSERA_CPU_DISPATCH

/// The x86-64 levels that the processor and the system support. g++ 12's __builtin_cpu_supports finds no features in
/// processors of other vendors than Intel and AMD.
struct Levels {
  bool v3 = false;
  bool v4 = false;
};

struct Cpuid {
  explicit Cpuid(unsigned leaf) { __get_cpuid_count(leaf, 0, &eax, &ebx, &ecx, &edx); }

  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

Levels find_levels() {
  if (!has_all(Cpuid(1).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE)) return {};
  // The system must save the wider registers when it switches threads.
  constexpr unsigned avx_registers = 0x06;
  constexpr unsigned avx512_registers = 0xe0;
  unsigned saved = 0;
  asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  const unsigned extensions = Cpuid(7).ebx;
  return {.v3 = has_all(saved, avx_registers) && has_all(extensions, bit_AVX2 | bit_BMI | bit_BMI2) &&
                has_all(Cpuid(0x80000001).ecx, bit_LZCNT),
          .v4 = has_all(saved, avx512_registers) &&
                has_all(extensions, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL)};
}

#endif

bool is_limited_to_avx2() {
  const char* variable = std::getenv("TESSERA_MAX_CPU_ISA");
  const std::string_view limit = variable != nullptr ? variable : "";
  if (!limit.empty() && limit != "avx2" && limit != "avx512") {
    fail<InputError>("cpu: TESSERA_MAX_CPU_ISA is '{}'; it must be avx2 or avx512", limit);
  }
  return limit == "avx2";
}

Backend& load_cpu() {
  std::string why_not;
  void* open = load_symbol(text("libtessera_cpu_{}.so", cpu::choose_module()), cpu::open_module_symbol, why_not);
  if (open == nullptr) fail("cpu: the kernels could not be loaded: {}", why_not);
  return *reinterpret_cast<cpu::OpenModule>(open)(is_limited_to_avx2());
}

}  // namespace

std::string_view cpu::choose_module() {
#ifdef TESSERA_CPU_DISPATCH
  const Levels levels = find_levels();
  if (!levels.v3) {
    fail(
        "cpu: this processor lacks AVX2, or another part of x86-64-v3, which Tessera's kernels need; to use it, build "
        "Tessera on this machine with -DTESSERA_CPU_ARCH=native");
  }
  return levels.v4 && !is_limited_to_avx2() ? "avx512" : "avx2";
#else
  return "custom";
#endif
}

Backend& cpu_backend() {
  static Backend& backend = load_cpu();
  return backend;
}

}  // namespace tessera::detail
