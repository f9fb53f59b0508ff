#include <dlfcn.h>

#include <cmath>
#include <filesystem>
#include <string>
#include <vector>

#include "core/cpu/baseline/modules.h"
#include "tests/support/test.h"
#include "tests/tools/sandbox.h"

namespace tessera::test::cli_processor_test {
namespace {

void require_dispatch() {
  if (detail::cpu::choose_module() == "custom") SKIP("this build has CPU kernels for one TESSERA_CPU_ARCH");
}

/// The launcher that runs a program on an emulated processor.
std::string emulating(const std::string& processor) {
  require_dispatch();
  if (dlsym(RTLD_DEFAULT, "__sanitizer_set_report_path") != nullptr) SKIP("sanitizers do not run under QEMU");
  if (!std::filesystem::exists("/usr/bin/qemu-x86_64")) SKIP("needs qemu-x86_64, from the package qemu-user");
  return "/usr/bin/qemu-x86_64 -cpu " + processor;
}

json info(const Sandbox& box, const std::string& launcher) {
  const Result result = box.run("info --json", launcher);
  INFO(result.err);
  REQUIRE(result.status == 0);
  return json::parse(result.out);
}

TEST_CASE("The program takes the widest kernels that the processor has, up to TESSERA_MAX_CPU_ISA") {
  require_dispatch();
  const Sandbox box;
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  for (const char* launcher : {"env -u TESSERA_MAX_CPU_ISA", "env TESSERA_MAX_CPU_ISA=avx512"})
    CHECK(info(box, launcher)["CPU vectors"] == (has_avx512 ? "AVX-512" : "AVX2"));

  const json limited = info(box, "env TESSERA_MAX_CPU_ISA=avx2");
  CHECK(limited["CPU vectors"] == "AVX2");
  CHECK(contains(limited["CPU bf16"].get<std::string>(), "widened"));

  const Result refused = box.run("info", "env TESSERA_MAX_CPU_ISA=sse2");
  CHECK(refused.status == 2);
  CHECK(contains(refused.err, "TESSERA_MAX_CPU_ISA is 'sse2'; it must be avx2 or avx512"));
}

TEST_CASE("A processor without AVX2 gets a message, and no illegal instruction") {
  // No AVX; AVX alone; and AVX2 under a system that does not save its registers.
  const std::string launcher = emulating(GENERATE("Nehalem", "SandyBridge", "Haswell,-xsave"));
  const Sandbox box;
  CHECK(box.run("--version", launcher).status == 0);
  for (const char* arguments : {"info", "train --model convnet --data shapes --steps 1 --device cpu --out run"}) {
    CAPTURE(launcher, arguments);
    const Result result = box.run(arguments, launcher);
    CHECK(result.status == 1);
    CHECK(contains(result.err, "tessera: cpu: this processor lacks AVX2"));
    CHECK(contains(result.err, "-DTESSERA_CPU_ARCH=native"));
  }
}

TEST_CASE("A processor with only AVX2 trains as this one does") {
  const std::string launcher = emulating("Haswell");
  const Sandbox box;
  CHECK(info(box, launcher)["CPU vectors"] == "AVX2");
  const std::string train =
      "train --model convnet --data shapes --steps 2 --batch-size 4 --eval-batches 0 --device cpu --out ";
  box.ok(train + "here");
  REQUIRE(box.run(train + "there", launcher).status == 0);
  const std::vector<double> expected = column(box.metrics("here"), "loss");
  const std::vector<double> actual = column(box.metrics("there"), "loss");
  for (const size_t step : {0, 1}) CHECK(std::abs(actual.at(step) / expected.at(step) - 1) < 1e-5);
}

}  // namespace
}  // namespace tessera::test::cli_processor_test
