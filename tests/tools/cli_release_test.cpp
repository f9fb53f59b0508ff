// What the first release promised: its flags, and the run folders that it wrote.

#include <fmt/core.h>

#include "autograd/ops/creation.h"
#include "tests/tools/sandbox.h"

namespace cli_release_test {

using namespace tessera;
using namespace tessera::test;
namespace fs = std::filesystem;

namespace {

/// The release wrote these whole runs of 8 steps, with checkpoints at 4 and 8. `sharded` has two ranks, ZeRO 2, AdamW,
/// dropout, an average and layer scales; `fp16` has SGD and a loss scale that grows.
void copy_run(const Sandbox& box, const std::string& name, const std::string& to) {
  fs::copy(source_dir() / "tests/fixtures/runs_v1" / name, box / to, fs::copy_options::recursive);
}

void require_same_weights(const fs::path& actual, const fs::path& expected, double bound) {
  const StateDict weights = load_safetensors(actual);
  const StateDict wanted = load_safetensors(expected);
  REQUIRE(weights.size() == wanted.size());
  for (const auto& [name, tensor] : wanted) {
    INFO(name);
    // The keys' bias has no gradient but rounding, which Adam amplifies.
    if (!name.ends_with("qkv.bias")) require_close(weights.at(name), tensor, {.atol = bound});
  }
}

}  // namespace

TEST_CASE("release: every flag is still there, with its choices") {
  const Sandbox box;
  std::map<std::string, std::string> help;
  std::istringstream lines(read_file(source_dir() / "tests/release/flags.txt"));
  for (std::string line; std::getline(lines, line);) {
    INFO(line);
    std::string command;
    std::string flag;
    std::string value;
    std::istringstream(line) >> command >> flag >> value;
    if (!help.contains(command)) help[command] = box.ok(command + " --help");
    size_t at = help[command].find("\n  " + flag + " ");
    if (at == std::string::npos) at = help[command].find("\n  " + flag + "\n");
    REQUIRE(at != std::string::npos);

    std::string shown;
    std::istringstream(help[command].substr(at + flag.size() + 3)) >> shown;
    std::istringstream choices(contains(value, "|") ? value : "");
    for (std::string choice; std::getline(choices, choice, '|');)
      CHECK(contains("|" + shown + "|", "|" + choice + "|"));
  }
  CHECK(help.size() == 8);
}

TEST_CASE("release: a killed run resumes to the end that the release reached") {
  const auto [name, flags, bound] = GENERATE(table<std::string, std::string, double>(
      {{"sharded", "", 1e-5}, {"sharded", "--ranks 4 --zero 3", 1e-5}, {"fp16", "", 1e-3}}));
  INFO(name << " " << flags);
  const Sandbox box;
  copy_run(box, name, "whole");
  copy_run(box, name, "run");
  for (const char* late : {"checkpoints/step-00000008", "model.safetensors", "average.safetensors", "summary.json"}) {
    fs::remove_all(box / "run" / late);
  }

  CHECK(contains(box.ok("train --out run --resume " + flags), "resuming from step 4"));
  for (const std::string key : {"step", "loss", "lr", "test_loss", "loss_scale", "average_loss"}) {
    INFO(key);
    require_close(from_vector(column(box.metrics("run"), key)), from_vector(column(box.metrics("whole"), key)),
                  {.atol = 10 * bound});
  }
  for (const std::string file : {"model.safetensors", "average.safetensors"}) {
    if (fs::exists(box / "whole" / file)) require_same_weights(box / "run" / file, box / "whole" / file, bound);
  }
}

TEST_CASE("release: a finished run is scored, exported, reported and made longer") {
  const std::string name = GENERATE("sharded", "fp16");
  const Sandbox box;
  copy_run(box, name, "run");
  CHECK(contains(box.ok("train --out run --resume"), "has already finished"));

  const json scores = json::parse(box.ok("eval --weights run --data shapes --eval-batches 1 --device cpu --json"));
  CHECK(std::abs(scores["loss"].get<double>() - box.summary("run")["test_loss"].get<double>()) < 1e-3);
  box.ok("export run --out exported.safetensors");
  require_same_weights(box / "exported.safetensors", box / "run/model.safetensors", 0);
  box.ok("report run --out report.html");

  CHECK(contains(box.ok("train --out run --resume --steps 10"), "resuming from step 8"));
  CHECK(column(box.metrics("run"), "loss").size() == 10);
}

TEST_CASE("release: a rate that was edited in config.toml is refused, although its checkpoints hold no settings") {
  const Sandbox box;
  copy_run(box, "fp16", "run");
  std::string config = box.read("run/config.toml");
  const std::string line = "lr = 0.1\n";
  write_file(box / "run/config.toml", config.replace(config.find(line), line.size(), "lr = 0.5\n"));
  const Result result = box.run("train --out run --resume --steps 10");
  CHECK(result.status == 2);
  CHECK(contains(result.err, "--lr 0.5 (was 0.1)"));
}

}  // namespace cli_release_test
