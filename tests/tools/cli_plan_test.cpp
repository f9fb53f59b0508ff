#include <algorithm>
#include <cmath>

#include "tests/tools/sandbox.h"

namespace cli_plan_test {

using namespace tessera::test;

namespace {

double most(const json& summary, const std::string& key) {
  const std::vector<double> values = column(summary["ranks"].get<std::vector<json>>(), key);
  return *std::max_element(values.begin(), values.end());
}

}  // namespace

TEST_CASE("train takes the flags that plan lists, and measures what it estimated") {
  const Sandbox box;
  const std::vector<json> layouts = json_lines(
      box.ok("plan --model vit --depth 4 --width 64 --batch-size 16 --precision fp32 --sequence-parallel --no-offload "
             "--bucket-size 2^14 --ranks 4 --memory 1 --layouts 100 --json"));
  // Four ZeRO stages on each of three meshes with a data axis, and three meshes without.
  REQUIRE(layouts.size() == 15);
  for (const json& layout : layouts) {
    const std::string flags = layout["flags"];
    INFO(flags);
    std::filesystem::remove_all(box / "run");
    box.ok("train --data shapes --device cpu --steps 5 --eval-batches 0 --checkpoint-every 0 --out run " + flags);
    const json summary = box.summary("run");
    CHECK(std::abs(layout["estimated_peak_bytes"].get<double>() / most(summary, "peak_bytes") - 1) < 0.1);
    CHECK(std::abs(5 * layout["estimated_sent_bytes"].get<double>() / most(summary, "sent_bytes") - 1) < 0.1);
  }
}

TEST_CASE("plan labels its estimates, states its rates, and says what it left out") {
  const std::string page = Sandbox().ok("plan --model resnet9 --ranks 2 --memory 80 --network-bandwidth 12.5");
  for (const char* part :
       {"Estimates", "12.5 GB/s to other hosts", "--dp 2 --micro-batch-size 256",
        "tessera train --model resnet9 --ranks 2 --batch-size 512 --precision bf16\n", "Left out: tensor size 2"}) {
    INFO(page);
    CHECK(contains(page, part));
  }
}

TEST_CASE("plan refuses a job that nothing fits") {
  const Sandbox box;
  for (const auto& [flags, message] : std::vector<std::pair<std::string, std::string>>{
           {"--ranks 2", "--ranks and --memory are required"},
           {"--ranks 2 --memory 0", "--memory"},
           {"--ranks 2 --memory 0.001", "the smallest found needs"},
           {"--ranks 7 --memory 80", "no layout of 7 ranks divides both the model and a batch of 128"}}) {
    const Result result = box.run("plan --model mlp " + flags);
    INFO(flags << "\n" << result.err);
    CHECK(result.status == 2);
    CHECK(contains(result.err, message));
  }
}

}  // namespace cli_plan_test
