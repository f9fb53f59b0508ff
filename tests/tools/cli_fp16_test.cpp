// Loss scaling in the program, on several ranks against one.

#include "tests/support/test.h"
#include "tests/tools/sandbox.h"

namespace cli_fp16_test {

using namespace tessera::test;

TEST_CASE("fp16 skips the same steps on 8 ranks, in micro-batches and in a pipeline as on one rank") {
  // At depth 1 the class token's gradient, summed over the whole batch, is beyond f16's range.
  const std::string depth = GENERATE("1", "2");
  const Sandbox box;
  const auto skipped_steps = [&](const std::string& out, const std::string& layout) {
    box.ok("train --model vit --depth " + depth +
           " --width 8 --heads 1 --patch-size 16 --data shapes --device cpu "
           "--precision fp16 --batch-size 32 --steps 20 --eval-batches 0 --checkpoint-every 0 --out " +
           out + layout);
    std::vector<int64_t> steps;
    for (const json& line : box.metrics(out)) {
      if (line.value("skipped", false)) steps.push_back(line["step"]);
    }
    return steps;
  };
  const std::vector<int64_t> expected = skipped_steps("one", "");
  REQUIRE(expected.size() < 10);
  CHECK(skipped_steps("eight", " --ranks 8") == expected);
  if (depth == "1") return;
  CHECK(skipped_steps("cut", " --ranks 8 --pp 2 --micro-batch-size 4 --zero 3 --mode graph") == expected);
}

}  // namespace cli_fp16_test
