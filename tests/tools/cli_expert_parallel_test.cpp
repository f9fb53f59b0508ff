// The program's --ep.

#include "autograd/ops/creation.h"
#include "tests/tools/language_run.h"

namespace cli_expert_parallel_test {

using namespace tessera;
using namespace tessera::test;

namespace {

constexpr const char* training =
    "train --model experts --data chats.jsonl --threads 1 --device cpu --precision fp64 --save-precision fp64 "
    "--batch-size 4 --schedule constant --warmup 0 --eval-every 2";

/// The folder `experts`, with the tiny tokenizer and no weights.
void add_mixtral(const Sandbox& box) {
  std::filesystem::copy(source_dir() / "tests/fixtures/language/tokenizer", box / "experts");
  json config = json::parse(read_file(source_dir() / "tests/fixtures/language/mixtral/config.json"));
  config["vocab_size"] = 500;
  write_file(box / "experts/config.json", config.dump());
}

}  // namespace

TEST_CASE("--ep: a run matches one rank, and a resumed run keeps the flag where it fits") {
  const LanguageSandbox box(40);
  add_mixtral(box);
  box.ok(training + std::string(" --out whole --steps 6"));
  CHECK_FALSE(contains(box.read("whole/config.toml"), "\nep = "));

  CHECK(contains(box.ok(training + std::string(" --out run --steps 2 --ep 2")), "2 ranks (data 2, "));
  require_lines(box.read("run/config.toml"), {"ep = 2"});
  CHECK(box.summary("run")["ranks"][1]["state_bytes"] < box.summary("whole")["ranks"][0]["state_bytes"]);
  CHECK(contains(box.ok("train --out run --resume --steps 4 --ranks 4 --zero 3"), "expert 2, ZeRO 3"));
  const json scores = box.eval("--device cpu --weights run --ep 2");
  CHECK(std::abs(scores["loss"].get<double>() - column(box.metrics("whole"), "test_loss").at(1)) < 1e-8);
  CHECK_FALSE(contains(box.ok("train --out run --resume --steps 6 --ranks 1"), "expert 2"));
  for (const char* key : {"loss", "test_loss"}) {
    CHECK(relative_error(from_vector(column(box.metrics("run"), key)), from_vector(column(box.metrics("whole"), key))) <
          1e-8);
  }
}

TEST_CASE("--ep: a size that cannot work is refused before any work, and the planner offers those that can") {
  const LanguageSandbox box;
  add_mixtral(box);
  for (const auto& [flags, message] :
       {std::pair{" --ranks 4 --tp 2 --ep 4", "--ep: 4 does not divide --dp times --cp, which is 2 with --ranks 4"},
        {" --ep 7 --batch-size 7", "which 7 expert ranks cannot divide"},
        {" --ep 2 --model base", "has no mixture-of-experts layer"},
        {" --ep 0", "--ep"}}) {
    const Result result = box.run(training + std::string(" --out run") + flags);
    INFO(flags << "\n" << result.err);
    CHECK(result.status == 2);
    CHECK(contains(result.err, message));
    CHECK_FALSE(std::filesystem::exists(box / "run"));
  }
  CHECK(contains(box.ok("plan --model experts --ranks 2 --memory 1 --batch-size 4 --layouts 100"), "--dp 2 --ep 2"));
}

}  // namespace cli_expert_parallel_test
