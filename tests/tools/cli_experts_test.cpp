// Mixtures of experts through the real program. tests/oracle/experts.py has transformers' side.

#include <cmath>

#include "autograd/ops.h"
#include "data/corpus.h"
#include "tests/support/tensors.h"
#include "tests/tools/language_run.h"

namespace cli_experts_test {

using namespace tessera;
using namespace tessera::test;
namespace fs = std::filesystem;

namespace {

const std::string plain_run =
    "train --model base --data ids.bin --recipe plain --seq-len 8 --batch-size 4 --lr 0.1 --device cpu --out run";

/// Sets up `plain_run`, and returns transformers' results.
StateDict prepare(const Sandbox& box, const std::string& name) {
  fs::copy(source_dir() / "tests/fixtures/language" / name, box / "base");
  StateDict expected = load_safetensors(source_dir() / "tests/fixtures/experts.safetensors");
  data::save_tokens(expected.at(name + "/stream").to_vector<int64_t>(), box / "ids.bin", 61);
  return expected;
}

}  // namespace

TEST_CASE("experts: the program follows transformers, and balances only when asked under the plain recipe") {
  const std::string name = GENERATE("mixtral", "qwen3_moe");
  const auto [kind, flags] = GENERATE(table<std::string, std::string>({
      {"plain", ""},
      {"balanced", " --balance-loss 0.5 --dp 2 --tp 2 --pp 2 --zero 3 --sequence-parallel --recompute"},
  }));
  CAPTURE(name, kind);
  const Sandbox box;
  const StateDict expected = prepare(box, name);
  const std::string run = name + "/program/" + kind;
  box.ok(plain_run + flags);
  require_close(from_vector(column(box.metrics("run"), "loss")), expected.at(run + "/losses"), {.atol = 2e-5});

  box.ok("export run/checkpoints --out exported");
  CHECK(load_safetensors(box / "exported").size() == load_safetensors(box / "base").size());
  const json scores =
      json::parse(box.ok("eval --json --device cpu --weights exported --data ids.bin --seq-len 8 --no-pack"));
  require_close(expected.at(run + "/test_loss"), {std::log(scores["perplexity"].get<double>())}, {.atol = 2e-5});
}

TEST_CASE("experts: graph mode says that it runs eagerly, and a resumed run keeps its balance loss") {
  const Sandbox box;
  const StateDict expected = prepare(box, "mixtral");
  const Result first = box.run(plain_run + " --balance-loss 0.5 --mode graph --steps 2");
  CHECK(first.status == 0);
  CHECK(contains(first.err, "the steps run eagerly"));
  CHECK(box.summary("run")["fallbacks"][0]["problem"] == "a mixture of experts");

  const Result changed = box.run(plain_run + " --resume --steps 5 --balance-loss 0.1");
  CHECK(changed.status == 2);
  CHECK(contains(changed.err, "--balance-loss 0.1 (was 0.5)"));
  box.ok(plain_run + " --resume --steps 5 --micro-batch-size 1");
  require_close(from_vector(column(box.metrics("run"), "loss")), expected.at("mixtral/program/balanced/losses"),
                {.atol = 2e-5});
}

TEST_CASE("experts: LoRA on chats takes the model's coefficient, and the result generates and is planned") {
  const LanguageSandbox box(20);
  copy_language_model(box, "experts", "qwen3_moe");
  const auto first_loss = [&](const std::string& out, const std::string& flags) {
    box.ok("train --model experts --data chats.jsonl --lora-rank 2 --steps 2 --device cpu --out " + out + flags);
    return box.metrics(out).at(0)["loss"].get<double>();
  };
  // Three of eight experts are chosen, so even routing gives 3.
  const double balance = (first_loss("usual", "") - first_loss("off", " --balance-loss 0")) / 0.001;
  CHECK(balance > 2.9);
  CHECK(balance < 4);

  box.ok("export usual --out merged");
  const auto generated = [&](const std::string& flags) {
    return json::parse(
        box.ok("generate --prompt Who --max-tokens 6 --temperature 0 --device cpu --json " + flags))["tokens"];
  };
  CHECK(generated("--weights merged --tp 2") == generated("--weights usual"));
  CHECK(contains(box.ok("plan --model experts --ranks 2 --memory 1 --seq-len 16"), "--dp 2"));

  box.fine_tune("dense", " --recipe plain --steps 1 --device cpu");
  CHECK_FALSE(contains(box.read("dense/config.toml"), "balance-loss"));
}

}  // namespace cli_experts_test
