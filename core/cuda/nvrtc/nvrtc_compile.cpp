#include <nvrtc.h>

#include <array>
#include <memory>

#include "core/cuda/nvrtc/nvrtc_compile.h"
#include "core/cuda/runtime/libraries.h"
#include "core/errors/fail.h"
#include "core/graph/map_source.h"

namespace tessera::detail::cuda {
namespace {

/// In place of headers, which would have to be found at run time and take longer to compile than the kernel.
constexpr const char* prelude = R"(
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
#define TESSERA_HOST_DEVICE __device__ __forceinline__

namespace std {
using ::acos, ::acosh, ::asin, ::asinh, ::atan, ::atan2, ::atanh, ::ceil, ::copysign, ::cos, ::cosh;
using ::erf, ::erfc, ::exp, ::exp2, ::expm1, ::floor, ::fmod, ::hypot, ::lgamma, ::log, ::log10;
using ::log1p, ::log2, ::pow, ::rint, ::sin, ::sinh, ::sqrt, ::tan, ::tanh, ::trunc;
}

TESSERA_HOST_DEVICE float widen_f16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

TESSERA_HOST_DEVICE uint16_t narrow_f16(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
)";

void check_nvrtc(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) fail("graph: NVRTC reports {}", nvrtcGetErrorString(result));
}

std::string log_of(nvrtcProgram program) {
  size_t size = 0;
  check_nvrtc(nvrtcGetProgramLogSize(program, &size));
  std::string log(size, '\0');
  check_nvrtc(nvrtcGetProgramLog(program, log.data()));
  return log.substr(0, log.find('\0'));
}

std::string compile(const std::string& source, const std::string& target) {
  nvrtcProgram program = nullptr;
  check_nvrtc(nvrtcCreateProgram(&program, source.c_str(), "fused_map.cu", 0, nullptr, nullptr));
  const std::shared_ptr<void> destroy(nullptr, [&program](void*) { nvrtcDestroyProgram(&program); });
  const std::array options{"--std=c++20", target.c_str()};
  if (const nvrtcResult result = nvrtcCompileProgram(program, options.size(), options.data());
      result != NVRTC_SUCCESS) {
    fail("graph: NVRTC could not compile a fused kernel ({}); turn GraphOptions::fuse off. It says: {}",
         nvrtcGetErrorString(result), log_of(program));
  }
  size_t size = 0;
  check_nvrtc(nvrtcGetCUBINSize(program, &size));
  std::string code(size, '\0');
  check_nvrtc(nvrtcGetCUBIN(program, code.data()));
  return code;
}

}  // namespace

std::string describe_nvrtc() {
  int major = 0;
  int minor = 0;
  check_nvrtc(nvrtcVersion(&major, &minor));
  return text("{}.{}", major, minor);
}

std::string compile_map(const std::string& source, int architecture, const KernelCache& cache) {
  const std::string whole = prelude + graphs::map_library() + source;
  const std::string target = text("--gpu-architecture=sm_{}", architecture);
  const std::string key = text("NVRTC {} {}\n{}", describe_nvrtc(), target, whole);
  if (std::optional<std::string> known = cache.find(key)) return *std::move(known);
  std::string code = compile(whole, target);
  cache.keep(key, code);
  return code;
}

}  // namespace tessera::detail::cuda
