// Jobs that are too large are refused before they take memory, and the others take no more than they need.

#include "tests/tools/sandbox.h"

namespace cli_limits_test {

using namespace tessera::test;

TEST_CASE("A job that cannot fit in this machine's memory is refused before it starts") {
  const auto [command, cause] = GENERATE(table<std::string, std::string>({
      {"train --data shapes --out run --model vit --width 1e6 --heads 1", "choose a smaller model"},
      // No single tensor of this one is too large to be granted.
      {"train --data shapes --out run --model vit --width 16384 --heads 1 --depth 1000", "choose a smaller model"},
      {"train --data shapes --out run --model vit-base --image-size 2048 --batch-size 40000", "--micro-batch-size"},
      {"bench vit:1 --width 1e6 --heads 1", "choose a smaller model"},
      {"bench resnet18:10000000", "--micro-batch-size"},
  }));
  const Sandbox box;
  const Result result = box.run(command + " --device cpu");
  INFO(command << "\n" << result.err);
  CHECK(result.status == 2);
  CHECK(contains(result.err, "this machine has"));
  CHECK(contains(result.err, cause));
  CHECK(!std::filesystem::exists(box / "run"));
}

TEST_CASE("The memory check counts both moments of adam and adamw") {
  const std::string optimizer = GENERATE("adam", "adamw");
  const Result result = Sandbox().run(
      "train --data shapes --model vit --width 1e6 --heads 1 --depth 1 --device cpu --optimizer " + optimizer);
  // A block has 12 w^2 weights, and the model 140 w + 10 more. Each has a value, a gradient and two moments of 4 bytes.
  INFO(result.err);
  CHECK(contains(result.err, "12000140000010 parameters"));
  CHECK(contains(result.err, "at least 192002.2 GB"));
}

TEST_CASE("A run of very many micro-batches is not recorded, and its summary says so") {
  const Sandbox box;
  box.ok(
      "train --model vit --width 8 --heads 1 --patch-size 32 --depth 4 --data shapes --batch-size 64 "
      "--accumulation-steps 64 --steps 3 --eval-batches 0 --device cpu --out run");
  const json fallbacks = box.summary("run")["fallbacks"];
  REQUIRE(fallbacks.size() == 1);
  CHECK(fallbacks[0]["operation"] == "graph");
}

}  // namespace cli_limits_test
