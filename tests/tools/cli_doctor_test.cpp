#include <cstdlib>
#include <map>
#include <set>

#include "tests/tools/sandbox.h"

namespace cli_doctor_test {

using namespace tessera;
using test::contains;
using test::json;
using test::Sandbox;
using Names = std::set<std::string>;

namespace {

/// Tests share their machine, and must not time anything.
const std::string patient = " --timeout 900 ";

struct Report {
  explicit Report(const std::string& output) {
    const json whole = json::parse(output);
    REQUIRE(whole.size() == 1);
    for (const json& check : whole.at("checks")) {
      REQUIRE(check.size() == 3);
      with_status[check.at("status")].insert(check.at("name").get<std::string>());
      detail[check.at("name")] = check.at("detail");
    }
  }

  std::map<std::string, Names> with_status;
  std::map<std::string, std::string> detail;
};

/// Runs the doctor on the CPU with tests/tools/broken_library preloaded.
test::Result run_broken(const Sandbox& box, const std::string& fault, const std::string& flags) {
  std::filesystem::copy_file(test::binary_dir() / "../lib/libtest_broken_library.so", box / "broken.so");
  return box.run("doctor --device cpu --json " + flags,
                 "env LD_PRELOAD=./broken.so ASAN_OPTIONS=verify_asan_link_order=0 PLANTED_FAULT=" + fault);
}

}  // namespace

TEST_CASE("doctor passes on a CPU, and leaves nothing behind") {
  const Sandbox box;
  const test::Result result =
      box.run("doctor --device cpu --json" + patient, "env XDG_CACHE_HOME=" + (box / "cache").string());
  INFO(result.out << result.err);
  REQUIRE(result.status == 0);
  Report report(result.out);
  CHECK(report.with_status["skip"] == Names{"streams", "tuning", "MPI"});
  CHECK(report.with_status["pass"].size() == 20);
  CHECK(contains(report.detail["collectives"], "3 ranks over threads"));
  CHECK_FALSE(std::filesystem::exists(box / "cache"));

  const std::string table = box.ok("doctor --device cpu" + patient);
  CHECK(contains(table, "\npass  graph replay "));
  CHECK(table.ends_with("\n20 passed, 0 failed, 3 skipped\n"));
}

TEST_CASE("doctor passes on a GPU, and names it as info does", "[cuda]") {
  const Sandbox box;
  const test::Result result = box.run("doctor --device cuda --json" + patient);
  INFO(result.out << result.err);
  REQUIRE(result.status == 0);
  Report report(result.out);
  const json info = json::parse(box.ok("info --json"));
  CHECK(contains(report.detail["device"], info["cuda:0"]));
  Names skipped{"MPI"};
  if (device_count(DeviceType::cuda) == 1) skipped.insert("collectives");
  if (contains(info["cudnn-frontend"], "not in this build")) skipped.insert("flash attention");
  if (contains(info["cuDNN"], "not in this build")) skipped.insert({"convolution", "tuning"});
  if (contains(info["NVRTC"], "not in this build")) skipped.insert("fused elementwise");
  CHECK(report.with_status["skip"] == skipped);
}

TEST_CASE("doctor does not pass a library that never ran", "[cuda]") {
  if (std::getenv("TESSERA_SIMULATED_GPUS") == nullptr) SKIP("only the simulator's libraries can be made to refuse");
  const auto examine = [](const std::string& variables) {
    const test::Result result = Sandbox().run("doctor --device cuda --json" + patient, "env " + variables);
    INFO(result.out << result.err);
    REQUIRE(result.status == 0);
    return Report(result.out);
  };
  Report none = examine("TESSERA_SIMULATED_REFUSED_ENGINES=2 TESSERA_SIMULATED_MISSING_KERNELS=1");
  for (const auto& [name, reason] : {std::pair{"flash attention", "cuDNN refused to run any engine"},
                                     {"convolution", "cuDNN has no acceptable engine"},
                                     {"matrix products", "cuBLASLt has no kernel with a bias epilogue"},
                                     {"product epilogues", "cuBLASLt has no kernel with this epilogue"},
                                     {"tuning", "cuBLASLt has no kernel"}}) {
    INFO(name << ": " << none.detail[name]);
    CHECK(none.with_status["skip"].contains(name));
    CHECK(contains(none.detail[name], reason));
  }

  Report second_engine = examine("TESSERA_SIMULATED_REFUSED_ENGINES=1");
  CHECK(second_engine.with_status["pass"].contains("flash attention"));
  CHECK(contains(second_engine.detail["fallbacks"], "a simulated refusal"));
}

TEST_CASE("doctor reports a check that is wrong or dies, and runs the others") {
  const auto [fault, words] = GENERATE(table<std::string, std::string>({
      {"value", "log_softmax in f32, result 1 of 2: wrong result; the relative error against the CPU is 0.001"},
      {"gradient", "log_softmax in f32, result 2 of 2: wrong result"},
      {"nan", "nan, and at most"},
      {"crash", "crashed with signal 9"},
      {"exit", "without a result"},
  }));
  const Sandbox box;
  const test::Result result = run_broken(box, fault, patient);
  INFO(result.out << result.err);
  CHECK(result.status == 1);
  CHECK(contains(result.err, "tessera: doctor: these checks failed: softmax and losses\n"));
  Report report(result.out);
  CHECK(report.with_status["fail"] == Names{"softmax and losses"});
  CHECK(report.with_status["pass"].size() == 19);
  CHECK(contains(report.detail["softmax and losses"], words));
}

TEST_CASE("doctor stops a check that hangs, and runs the others") {
  const Sandbox box;
  const test::Result result = run_broken(box, "hang", "--timeout 5");
  INFO(result.out << result.err);
  CHECK(result.status == 1);
  Report report(result.out);
  CHECK(contains(report.detail["softmax and losses"], "hung, and was stopped after 5"));
  // On a busy machine, one of the large checks may run out of time too.
  CHECK(report.with_status["pass"].contains("pooling"));
  CHECK(report.detail.size() == 23);
}

TEST_CASE("doctor lists each fallback once, with its reason") {
  const Sandbox box;
  const test::Result result = run_broken(box, "fallback", patient);
  INFO(result.out << result.err);
  CHECK(result.status == 0);
  CHECK(Report(result.out).detail["fallbacks"] ==
        "these left their fast paths:\nlog_softmax (f32): the planted reason\n"
        "log_softmax (bf16): the planted reason\nlog_softmax (f16): the planted reason");
}

TEST_CASE("doctor checks MPI under mpirun") {
  if (!std::filesystem::exists(test::binary_dir() / "../lib/libtessera_mpi.so")) SKIP("this build has no MPI");
  const Sandbox box;
  std::filesystem::copy_file(test::source_dir() / "tests/distributed/mpirun.sh", box / "mpirun.sh");
  const test::Result result = box.run("doctor --device cpu" + patient, "env OMP_NUM_THREADS=1 ./mpirun.sh -n 2");
  INFO(result.out << result.err);
  CHECK(result.status == 0);
  CHECK(contains(result.out, "2 ranks over MPI"));
}

TEST_CASE("doctor refuses bad flags and a GPU that is not there") {
  const auto [flags, words] = GENERATE(table<std::string, std::string>({
      {"--device tpu", "'tpu' is not available"},
      {"--device cuda:99", "--device: cuda:99"},
      {"--timeout 0", "--timeout"},
      {"--epochs 1", "--epochs"},
      {"gpu", "follows no flag"},
  }));
  const test::Result result = Sandbox().run("doctor --json " + flags);
  INFO(result.err);
  CHECK(result.status == 2);
  CHECK(result.out.empty());
  CHECK(contains(result.err, words));
}

}  // namespace cli_doctor_test
