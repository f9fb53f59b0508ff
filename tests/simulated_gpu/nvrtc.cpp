// NVRTC's entry points, over the host's compiler. The "machine code" is a shared library.

#include <fcntl.h>
#include <nvrtc.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <regex>
#include <sstream>
#include <utility>

#include "tests/simulated_gpu/simulator.h"

// NOLINTNEXTLINE(readability-identifier-naming): NVRTC's header leaves this type for the library to define.
struct _nvrtcProgram {
  std::string source;
  std::string log{};
  std::string code{};
};

namespace {

namespace fs = std::filesystem;
using namespace tessera::test::simulated;

/// What NVRTC has built in. Headers would take several times as long to compile as the kernel.
constexpr std::string_view prelude = R"(
#define __CUDACC__
#define __global__
#define __device__
#define __forceinline__ inline
#define memcpy __builtin_memcpy
#define ONE(name) inline float name(float x) { return __builtin_##name##f(x); } \
                  inline double name(double x) { return __builtin_##name(x); }
#define TWO(name) inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
                  inline double name(double x, double y) { return __builtin_##name(x, y); }
ONE(acos) ONE(acosh) ONE(asin) ONE(asinh) ONE(atan) ONE(atanh) ONE(ceil) ONE(cos) ONE(cosh) ONE(erf)
ONE(erfc) ONE(exp) ONE(exp2) ONE(expm1) ONE(floor) ONE(lgamma) ONE(log) ONE(log10) ONE(log1p) ONE(log2)
ONE(rint) ONE(sin) ONE(sinh) ONE(sqrt) ONE(tan) ONE(tanh) ONE(trunc)
TWO(atan2) TWO(copysign) TWO(fmod) TWO(hypot) TWO(pow)
static struct { unsigned x; } blockIdx, blockDim, threadIdx;
inline float cvt(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short cvt(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
)";

/// The HostKernel of cudart/kernels.cpp. Braces fix the order in which the arguments are taken.
constexpr std::string_view postlude = R"(
template <class... P> constexpr int count(void (*)(P...)) { return sizeof...(P); }
template <class... P> void call(void (*)(P...), void** values) {
  struct Call { Call(P... p) { fused_map(p...); } };
  Call{static_cast<P>(*values++)...};
}
static void run(void** values, unsigned blocks, unsigned threads) {
  blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x-- > 0;)
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) call(fused_map, values);
}
struct HostKernel { int parameters; decltype(&run) function; };
HostKernel simulated_kernel{count(fused_map), run};
)";

/// The source's only PTX converts between f16 and f32.
std::string without_ptx(const std::string& source) {
  static const std::regex conversion(R"re(asm\("cvt[\w.]+ %0, %1;" : "=\w"\((\w+)\) : "\w"\((\w+)\)\))re");
  return std::regex_replace(source, conversion, "$1 = cvt($2)");
}

std::string contents(const fs::path& file) {
  return (std::ostringstream() << std::ifstream(file, std::ios::binary).rdbuf()).str();
}

/// A misaligned access faults on a GPU, so it traps here.
bool compile(const fs::path& folder) {
  std::vector<std::string> words{"g++",
                                 "-std=c++20",
                                 "-O1",
                                 "-shared",
                                 "-fPIC",
                                 "-fno-semantic-interposition",
                                 "-fno-strict-aliasing",
                                 "-fwrapv",
                                 "-fsanitize=alignment",
                                 "-fsanitize-undefined-trap-on-error",
                                 "-nodefaultlibs",
                                 folder / "kernel.cpp",
                                 "-lgcc",
                                 "-o",
                                 folder / "kernel.so"};
  if (const char* compiler = std::getenv("CXX")) words[0] = compiler;
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  const fs::path log = folder / "log";
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  const int error = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fatal("fused kernels need the compiler " + words[0] + "; CXX names another");
  int status = -1;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  return status == 0;
}

nvrtcResult give_size(size_t bytes, size_t* size) {
  *size = bytes;
  return NVRTC_SUCCESS;
}

nvrtcResult give(const char* data, size_t bytes, char* target) {
  std::memcpy(target, data, bytes);
  return NVRTC_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): NVRTC's names are in another style.

// The version is part of the kernel cache's key. No real one starts with 0, and this one changes with the text above.
nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 0;
  *minor = static_cast<int>(std::hash<std::string>()(std::string(prelude) + std::string(postlude)) % 10000);
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return "an error from the host's compiler"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/, int /*header_count*/,
                               const char* const* /*headers*/, const char* const* /*header_names*/) {
  *program = new _nvrtcProgram{source};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete std::exchange(*program, nullptr);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int /*option_count*/, const char* const* /*options*/) {
  std::string name = fs::temp_directory_path() / "tessera-kernel-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fatal("cannot create " + name);
  const fs::path folder = name;
  std::ofstream(folder / "kernel.cpp") << prelude << without_ptx(program->source) << postlude;
  const bool has_compiled = compile(folder);
  program->log = contents(folder / "log");
  const std::string library = contents(folder / "kernel.so");
  const HostCodeHeader header{library.size()};
  program->code = std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + library;
  fs::remove_all(folder);
  return has_compiled ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  return give_size(program->log.size() + 1, size);
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  return give(program->log.c_str(), program->log.size() + 1, log);
}
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) { return give_size(program->code.size(), size); }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* code) {
  return give(program->code.data(), program->code.size(), code);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
