// Checkpoints, signals and export, through the program.

#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <random>
#include <thread>

#include "autograd/ops.h"
#include "distributed/checkpoint.h"
#include "tests/tools/sandbox.h"

namespace cli_resume_test {

using namespace tessera;
using namespace tessera::test;
namespace fs = std::filesystem;

namespace {

/// Every kind of state, and a schedule that does not depend on the length of the run.
const std::string stateful =
    "--model vit --depth 2 --width 8 --heads 2 --patch-size 16 --dropout 0.1 --precision fp16 --loss-scale 8 "
    "--loss-scale-interval 4 --schedule step --decay-every 5 --decay-factor 0.9 --warmup 0 --average-decay 0.5 ";
const std::string endless = " --steps 1e9";

std::vector<int64_t> saved_steps(const Sandbox& box, const std::string& out) {
  std::vector<int64_t> steps;
  for (const dist::CheckpointInfo& saved : dist::list_checkpoints(box / out / "checkpoints"))
    steps.push_back(saved.step);
  return steps;
}

int64_t newest_step(const Sandbox& box, const std::string& out) {
  const std::vector<int64_t> steps = saved_steps(box, out);
  return steps.empty() ? 0 : steps.back();
}

void require_same_files(const Sandbox& box, const std::string& run, const std::string& other) {
  CHECK(box.read(run + "/metrics.jsonl") == box.read(other + "/metrics.jsonl"));
  for (const std::string name : {"/model.safetensors", "/average.safetensors"}) {
    CHECK((box.read(run + name) == box.read(other + name)));
  }
}

/// Resumes "run" for a few steps, and compares it with a run that was never broken.
void require_unbroken_ending(const Sandbox& box, const std::string& flags) {
  const int64_t saved = newest_step(box, "run");
  const std::string steps = " --steps " + std::to_string(saved + 4);
  box.train("run", flags + steps + " --resume");
  CHECK(box.summary("run")["resumed_from"] == saved);
  box.train("unbroken", flags + steps + " --checkpoint-every 0");
  require_same_files(box, "run", "unbroken");
}

/// Returns how many of the kills left a save unfinished.
int survive_kills(const std::string& flags, int kills) {
  const Sandbox box;
  std::mt19937 random(7);  // NOLINT(cert-msc51-cpp): the test is seeded
  int inside_saves = 0;
  for (int kill = 0; kill < kills; ++kill) {
    const int64_t lines = kill == 0 ? 0 : std::ranges::count(box.read("run/metrics.jsonl"), '\n');
    const int64_t saved = newest_step(box, "run");
    box.start(Sandbox::training("run", flags + endless + " --resume"));
    box.await_metrics("run", lines + 2);
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 30000));
    const Result killed = box.finish(SIGKILL);
    REQUIRE(killed.status == -SIGKILL);
    CHECK(contains(killed.out, saved == 0 ? "starting afresh" : "resuming from step " + std::to_string(saved) + "\n"));
    if (!fs::exists(box / "run/checkpoints")) continue;
    const auto entries = fs::directory_iterator(box / "run/checkpoints");
    inside_saves +=
        std::count_if(begin(entries), end(entries), [](const auto& entry) { return entry.is_directory(); }) >
                std::ssize(saved_steps(box, "run"))
            ? 1
            : 0;
  }
  write_file(box / "run/metrics.jsonl", box.read("run/metrics.jsonl") + R"({"step": 1)");
  require_unbroken_ending(box, flags);
  return inside_saves;
}

}  // namespace

TEST_CASE("A run that is killed and resumed ends bit-equal, with each step logged once", "[device]") {
  survive_kills(stateful + "--checkpoint-every 3 --eval-every 2", 3);
}

TEST_CASE("A sharded run survives kills") {
  survive_kills(stateful + "--checkpoint-every 2 --ranks 4 --tp 2 --zero 3", 3);
}

TEST_CASE("A sharded run survives fifty kills, ten or more of them inside a save", "[.slow]") {
  CHECK(survive_kills(stateful + "--checkpoint-every 1 --eval-every 5 --ranks 4 --zero 3 --whole-tensor-size 0", 50) >=
        10);
}

TEST_CASE("SIGINT and SIGTERM finish the step and save it") {
  for (const auto& [signal, layout] : {std::pair{SIGINT, ""}, {SIGTERM, "--ranks 4 --pp 2 --zero 1"}}) {
    const Sandbox box;
    const std::string running = fmt::format("{}{}{}", stateful, layout, endless);
    box.start(Sandbox::training("run", running));
    box.await_metrics("run", 2);
    const Result second = Sandbox().run(Sandbox::training(box / "run", running + " --resume"));
    CHECK(second.status == 2);
    CHECK(contains(second.err, "another process is writing"));

    const Result stopped = box.finish(signal);
    const int64_t steps = std::ssize(box.metrics("run"));
    CHECK(stopped.status == 1);
    CHECK(contains(stopped.err, "stopped the run at step " + std::to_string(steps) + " "));
    CHECK(saved_steps(box, "run") == std::vector{steps});
    CHECK_FALSE(fs::exists(box / "run/summary.json"));
    require_unbroken_ending(box, stateful + layout);
  }
}

TEST_CASE("A run resumes on another layout") {
  const Sandbox box;
  const std::string run = stateful + "--precision fp64 --save-precision fp64 --dropout 0 --batch-size 12 ";
  const auto train = [&](const std::string& out, const std::string& flags) {
    REQUIRE(box.run(Sandbox::training(out, run + flags)).status == 0);
    return from_vector(column(box.metrics(out), "loss"));
  };
  train("run", "--steps 2 --ranks 8 --tp 2 --pp 2 --zero 3 --whole-tensor-size 0");
  train("run", "--steps 4 --resume");
  train("run", "--steps 6 --resume --ranks 8 --tp 2 --pp 2 --zero 3 --micro-batch-size 2");
  CHECK(relative_error(train("run", "--steps 8 --resume --ranks 3 --zero 1"), train("unbroken", "--steps 8")) < 1e-12);
  CHECK(box.summary("run")["resumed_from"] == 6);
  CHECK(relative_error(box.weights("run").at("pos_embed"), box.weights("unbroken").at("pos_embed")) < 1e-10);
}

TEST_CASE("--resume can always be passed, and guards what the folder holds", "[device]") {
  const Sandbox box;
  box.train("run", "--resume");
  CHECK(contains(box.read("stdout"), "run has no checkpoint yet; starting afresh"));
  const auto contents = [&] {
    return box.read("run/metrics.jsonl") + box.read("run/config.toml") + box.read("run/summary.json");
  };
  const std::string finished = contents();
  CHECK(contains(box.ok(Sandbox::training("run", "--resume")), "already finished"));
  CHECK(contains(box.ok("train --out run --resume"), "already finished"));

  const Result changed = box.run(Sandbox::training("run", "--resume --steps 9 --lr 0.5 --seed 1"));
  CHECK(changed.status == 2);
  CHECK(contains(changed.err, "--seed 1 (was 0), --lr 0.5 (was 0.05)"));
  CHECK(box.run("train --model mlp --resume").status == 2);
  CHECK(contents() == finished);

  // As if it had been killed between its last checkpoint and its last files.
  const std::string weights = box.read("run/model.safetensors");
  fs::remove(box / "run/model.safetensors");
  fs::remove(box / "run/summary.json");
  CHECK(contains(box.run("train --out run --resume --steps 2").err, "at step 3, past its total of 2"));
  CHECK(box.train("run", "--resume").size() == 4);
  CHECK((box.read("run/model.safetensors") == weights));

  CHECK(contains(box.ok("train --out run --resume --steps 5"), "resuming from step 3 with --steps 5 (was 3)"));
  CHECK(column(box.metrics("run"), "step") == std::vector<double>{1, 2, 3, 3, 4, 5, 5});
}

TEST_CASE("A damaged checkpoint is named, and the one before it is used") {
  const Sandbox box;
  const std::string flags = stateful + "--checkpoint-every 2 --eval-batches 0 --steps ";
  box.train("run", flags + "4");
  for (const auto& entry : fs::directory_iterator(dist::list_checkpoints(box / "run/checkpoints").back().path)) {
    if (entry.path().extension() == ".safetensors") fs::resize_file(entry.path(), entry.file_size() - 1);
  }
  const Result resumed = box.run(Sandbox::training("run", flags + "6 --resume"));
  CHECK(contains(resumed.err, "warning"));
  CHECK(contains(resumed.out, "resuming from step 2"));
  box.train("unbroken", flags + "6");
  require_same_files(box, "run", "unbroken");
}

TEST_CASE("The best checkpoint is kept, and export gives any one's weights", "[device]") {
  const Sandbox box;
  const std::vector<json> metrics =
      box.train("run", "--steps 12 --eval-every 1 --eval-batch-size 64 --keep-checkpoints 1 --lr 0.2");
  const std::vector<double> scores = column(metrics, "top1");
  const int64_t best = std::ranges::max_element(scores) - scores.begin() + 1;
  REQUIRE(best < 12);
  CHECK(saved_steps(box, "run") == std::vector<int64_t>{best, 12});

  box.ok("export run --out last.safetensors");
  const StateDict last = load_safetensors(box / "last.safetensors");
  for (const auto& [name, weights] : box.weights("run")) CHECK(equal(last.at(name), weights));
  box.ok("export run --best --out best.safetensors");
  const std::string eval = "eval --data shapes --eval-batches 1 --json --deterministic --weights best.safetensors";
  CHECK(json::parse(box.ok(eval + Sandbox::on_device()))["loss"] == column(metrics, "test_loss").at(best - 1));

  for (const std::string arguments : {"export", "export run", "export absent --out x", "export . --best --out x"}) {
    CHECK(box.run(arguments).status == 2);
  }
}

TEST_CASE("The weight average is scored and saved beside the weights", "[device]") {
  const Sandbox box;
  box.train("start", "--recipe plain --steps 1 --lr 0");
  const json scores = box.train("run", "--recipe plain --steps 1 --average-decay 0.75").back();
  require_close(load_safetensors(box / "run/average.safetensors").at("fc3.bias"),
                0.75 * box.weights("start").at("fc3.bias") + 0.25 * box.weights("run").at("fc3.bias"));
  const std::string eval =
      "eval --data shapes --eval-batches 1 --json --deterministic --weights run/average.safetensors";
  CHECK(json::parse(box.ok(eval + Sandbox::on_device()))["loss"] == scores["average_loss"]);
  CHECK(scores["average_loss"] != scores["test_loss"]);
}

}  // namespace cli_resume_test
