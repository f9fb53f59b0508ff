// The program on several ranks, against itself on one.

#include <fmt/core.h>
#include <unistd.h>

#include <cmath>

#include "autograd/ops.h"
#include "tests/tools/reference_run.h"

namespace cli_ranks_test {

using namespace tessera;
using namespace tessera::test;
namespace fs = std::filesystem;

namespace {

const std::string tiny_vit = " --model vit --width 24 --heads 6 --patch-size 8 --data shapes ";
const std::vector<std::string> scenarios = {"vit-dp2-tp2-eager", "vit-pp4-eager", "vit-dp2-tp2",
                                            "vit-dp2-pp2",       "vit-dp4-zero3", "vit-dp2-tp2-pp2-zero3"};

void require_scenario_matches(const std::string& name, const std::string& flags) {
  const Sandbox box;
  fs::copy_file(source_dir() / "examples/configs" / (name + ".toml"), box / (name + ".toml"));
  Reference(box, "train --config " + name + ".toml" + Sandbox::on_device() + flags).require_match("", in_fp16);
  CHECK(column(box.metrics("run"), "loss_scale") == std::vector<double>(10, 1024));
  CHECK(box.summary("run")["ranks"].size() == (contains(name, "tp2-pp2") ? 8 : 4));
}

/// The program finds the data where the tests do.
void require_cifar() {
  const fs::path folder = data_dir();
  REQUIRE(fs::exists(folder));
}

void require_stages_match(const std::string& model) {
  require_cifar();
  const Sandbox box;
  const Reference one(box,
                      "train --model " + model + Sandbox::on_device() +
                          "--precision fp32 --batch-size 96 --steps 10 --optimizer sgd --lr 0.01 --eval-batches 1");
  for (const std::string micro : {" --micro-batch-size 1", " --micro-batch-size 8", ""}) {
    one.require_match("--ranks 3" + micro, in_fp32);
    for (int stage = 0; stage <= 3; ++stage) {
      const std::string layout = "--ranks 4 --zero " + std::to_string(stage) + micro;
      one.require_match(layout, in_fp32);
      one.require_match(layout + " --zero-group 2", in_fp32);
    }
  }
}

}  // namespace

TEST_CASE("Each shipped configuration matches one rank, with a tiny ViT") {
  for (const std::string& name : scenarios) require_scenario_matches(name, tiny_vit + "--eval-batch-size 7");
}

TEST_CASE("Each shipped configuration matches one rank at full size", "[.slow][cifar][device]") {
  require_cifar();
  for (const std::string& name : scenarios) {
    DYNAMIC_SECTION(name) { require_scenario_matches(name, "--eval-batches 2 --eval-batch-size 32"); }
  }
}

TEST_CASE("The convnet matches one rank at every stage and micro-batch size", "[cifar]") {
  require_stages_match("convnet");
}

TEST_CASE("The mlp matches one rank at every stage and micro-batch size", "[.slow][cifar]") {
  require_stages_match("mlp");
}

TEST_CASE("The vit matches one rank at every stage and micro-batch size", "[.slow][cifar]") {
  require_stages_match("vit");
}

TEST_CASE("No layout flag changes the run") {
  const Sandbox box;
  const Reference one(box,
                      "train --recipe deit --depth 4 --steps 4 --batch-size 8 --dropout 0 --drop-path 0.2 "
                      "--precision fp64 --save-precision fp64 --clip-norm 0.5 --eval-batches 2 --eval-batch-size 3" +
                          tiny_vit + Sandbox::on_device());
  for (const std::string flags : {
           "--dp 2 --tp 2 --sequence-parallel --zero 1 --offload --check-collectives",
           "--ranks 4 --pp 2 --pp-schedule interleaved --accumulation-steps 2 --zero 2 --bucket-size 100",
           "--pp 4 --pp-schedule zero-bubble --micro-batch-size 1",
           "--ranks 4 --pp 2 --pp-schedule zbv --zero 3 --whole-tensor-size 0 --micro-batch-size 1",
           "--pp 3 --pp-schedule gpipe --pp-layers 2,1,1 --micro-batch-size 2 --recompute",
           "--ranks 4 --zero 3 --whole-tensor-size 0 --zero-units blocks.*.mlp --no-overlap-param-gather",
           "--ranks 2 --no-overlap-grad-reduce --backend threads --timeout 100 --threads 1",
           "--zero 3 --offload",
       }) {
    one.require_match(flags, in_fp64);
  }
}

TEST_CASE("A zero-bubble schedule with recomputation warns once that it splits nothing") {
  const Sandbox box;
  const std::string train =
      "train --depth 2 --steps 1 --batch-size 2 --eval-batches 1 --eval-batch-size 2 --pp 2 --pp-schedule zero-bubble" +
      tiny_vit;
  CHECK(box.run(train + "--out plain").err.empty());
  const auto recomputed = box.run(train + "--recompute --out recomputed");
  CHECK(recomputed.status == 0);
  CHECK(recomputed.err ==
        "tessera: warning: --pp-schedule zero-bubble cannot split backward passes with --recompute; use interleaved to "
        "shorten the bubble\n");
}

TEST_CASE("Muon matches one rank at every stage, and under tensor and pipeline parallelism") {
  const Sandbox box;
  const Reference one(
      box,
      "train --optimizer muon --depth 2 --steps 3 --batch-size 12 --precision fp64 --save-precision fp64 "
      "--clip-norm 0.5 --eval-batches 1 --eval-batch-size 3" +
          tiny_vit + Sandbox::on_device());
  for (const std::string flags : {"--ranks 3", "--ranks 3 --zero 1", "--ranks 4 --zero 2 --zero-group 2",
                                  "--ranks 3 --zero 3 --whole-tensor-size 0", "--tp 2", "--ranks 2 --zero 1 --offload",
                                  "--dp 2 --tp 2 --pp 2 --zero 3 --check-collectives"}) {
    one.require_match(flags, in_fp64);
  }
}

TEST_CASE("Synchronised BatchNorm matches one rank") {
  const Sandbox box;
  Reference(box,
            "train --model resnet9 --data shapes --recipe plain --steps 2 --batch-size 2 --precision fp64 "
            "--save-precision fp64 --eval-batches 1 --eval-batch-size 1" +
                Sandbox::on_device())
      .require_match("--ranks 2 --sync-batch-norm", in_fp64);
}

TEST_CASE("The same command runs under mpirun") {
  const Sandbox box;
  if (!has_mpirun()) SKIP("this build or machine has no MPI");
  fs::copy_file(source_dir() / "tests/distributed/mpirun.sh", box / "mpirun.sh");
  const std::string mpirun = "bash mpirun.sh -n 4";
  const std::string command = "train --steps 3 --batch-size 8 --depth 2 --eval-batches 1 --device cpu" + tiny_vit;
  Reference(box, command).require_match("--pp 2 --zero 3 --checkpoint-every 2", in_fp32, mpirun);
  CHECK(box.summary("run")["ranks"].size() == 4);
  const std::string out = box.read("stdout");
  CHECK(out.find("3 steps of 8") == out.rfind("3 steps of 8"));
}

TEST_CASE("Slurm's tasks each get a GPU of their own, however they number them", "[cuda]") {
  if (device_count(DeviceType::cuda) < 2) SKIP("needs two GPUs");
  const Sandbox box;
  const std::string flags = " --model mlp --mode eager --checkpoint-every 0 ";
  const Tensor expected = from_vector(column(box.train("alone", flags + "--device cpu"), "loss"));
  int steps = 0;
  // Each task has the variables of its view. Returns rank 0's errors.
  const auto run_step = [&](const std::array<std::string, 2>& views) {
    const std::string step = std::to_string(++steps);
    const std::array<Sandbox, 2> tasks;
    for (int rank = 0; rank < 2; ++rank) {
      tasks.at(rank).start(Sandbox::training((box / step).string(), flags),
                           fmt::format("env MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 SLURM_JOB_ID={} SLURM_STEP_ID={} "
                                       "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={} SLURM_LOCALID={} {}",
                                       getpid(), step, rank, rank, views.at(rank)));
    }
    const Result first = tasks[0].finish();
    INFO(views[1] << ": " << first.err);
    CHECK(tasks[1].finish().status == first.status);
    if (first.err.empty())
      CHECK(relative_error(from_vector(column(box.metrics(step), "loss")), expected) <= in_fp32.losses);
    return first.err;
  };
  const std::string first_only = "CUDA_VISIBLE_DEVICES=0";
  CHECK(run_step({first_only, "CUDA_VISIBLE_DEVICES=1"}).empty());
  CHECK(run_step({"CUDA_VISIBLE_DEVICES=0,1", "CUDA_VISIBLE_DEVICES=1,0"}).empty());
  CHECK(contains(run_step({first_only, first_only + " SLURM_GPUS_PER_TASK=1"}), "ranks 0 and 1 would both use GPU"));
  if (std::getenv("TESSERA_SIMULATED_GPUS") == nullptr) return;
  // Under cgroups every task has the same variables.
  CHECK(run_step({first_only, first_only + " TESSERA_SIMULATED_HIDDEN_GPUS=1"}).empty());
}

TEST_CASE("--init and eval work on any layout") {
  const Sandbox box;
  const std::string model = tiny_vit + "--depth 2 --precision fp64 --save-precision fp64 ";
  const std::string layout = " --ranks 8 --tp 2 --pp 2 --zero 3 --whole-tensor-size 0";
  const json last = box.train("first", model + "--eval-batches 3 --eval-batch-size 5").back();
  box.train("second", model + "--seed 1 --lr 0 --init first/model.safetensors" + layout);
  for (const auto& [name, weights] : box.weights("first")) CHECK(equal(box.weights("second").at(name), weights));

  const json scores = json::parse(box.ok(
      "eval --weights first/model.safetensors --data shapes --eval-batches 3 --json" + Sandbox::on_device() + layout));
  CHECK(scores["samples"] == 15);
  require_close(from_vector<double>({scores["loss"], scores["top1"], scores["top5"]}),
                {last["test_loss"], last["top1"], last["top5"]}, {.rtol = 1e-12});
}

TEST_CASE("Each rank's measured state and traffic follow the ZeRO formulas") {
  const Sandbox box;
  constexpr double weight_bytes = 4 * (3073 * 1000 + 1001 * 1000 + 1001 * 10);
  // Weights, gradients and momentum; and how often three quarters of the weights' size are sent in a step.
  const std::vector<std::pair<double, double>> copies = {{3, 2}, {2.25, 2}, {1.5, 2}, {0.75, 3}};
  for (int stage = 0; stage <= 3; ++stage) {
    const std::string out = std::to_string(stage);
    box.train(out, "--model mlp --steps 2 --checkpoint-every 0 --ranks 4 --zero " + out);
    for (const json summary = box.summary(out); const json& rank : summary["ranks"]) {
      CAPTURE(stage, rank);
      CHECK(std::abs(rank["state_bytes"].get<double>() / weight_bytes / copies[stage].first - 1) < 0.02);
      CHECK(std::abs(rank["sent_bytes"].get<double>() / weight_bytes / (2 * 0.75 * copies[stage].second) - 1) < 0.02);
      CHECK(rank["peak_bytes"] >= rank["state_bytes"]);
    }
  }
}

TEST_CASE("A missing batch size is derived from the others and the data ranks") {
  const Sandbox box;
  const std::vector<std::pair<std::string, std::vector<std::string>>> cases = {
      {"--ranks 2", {"batch-size = 256"}},
      {"--ranks 4 --tp 2 --micro-batch-size 3", {"batch-size = 6", "micro-batch-size = 3"}},
      {"--dp 2 --micro-batch-size 2 --accumulation-steps 3", {"batch-size = 12", "micro-batch-size = 2"}},
      {"--dp 2 --batch-size 12 --accumulation-steps 2", {"batch-size = 12", "micro-batch-size = 3"}},
      {"--recipe plain --dp 2 --micro-batch-size 32", {"batch-size = 128", "micro-batch-size = 32"}},
  };
  for (const auto& [flags, lines] : cases) {
    fs::remove_all(box / "run");
    box.ok(fmt::format("train --recipe deit --depth 1 --steps 1 --eval-batches 0 --device cpu --out run{}{}", tiny_vit,
                       flags));
    require_lines(box.read("run/config.toml"), lines);
  }
}

TEST_CASE("An impossible layout is refused before the data is looked for") {
  const Sandbox box;
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"--ranks 6 --tp 4", "--tp 4 times --pp 1 does not divide --ranks 6"},
      {"--ranks 4 --dp 3", "--dp 3 times --tp 1 times --pp 1 is 3, not --ranks 4"},
      {"--ranks 3", "512 cannot be divided among 3 data ranks"},
      {"--ranks 2 --batch-size 12 --micro-batch-size 4", "4 times 2 data ranks does not divide --batch-size 12"},
      {"--ranks 2 --batch-size 12 --accumulation-steps 4", "4 times 2 data ranks does not divide --batch-size 12"},
      {"--ranks 2 --batch-size 8 --micro-batch-size 4 --accumulation-steps 2", "8 is not --micro-batch-size 4 times 2"},
      {"--recipe deit --batch-size 7", "7 is odd"},
      {"--zero 4", "--zero: 4 is out of range"},
      {"--ranks 4 --zero 1 --zero-group 3", "3"},
      {"--tp 8", "8"},
      {"--model resnet9 --tp 2", "plan"},
      {"--pp 7", "6 layers cannot fill 7 stages"},
      {"--pp 2 --pp-layers 3 4", "adds up to 7 layers"},
      {"--pp 2 --pp-layers 3,x", "'x' is not a number of layers"},
      {"--pp 4 --pp-schedule interleaved", "6 layers cannot fill 4 stages with 2 chunks"},
      {"--pp 4 --pp-schedule zbv", "6 layers cannot fill 4 stages with 2 chunks"},
      {"--ranks 2 --zero 3 --zero-units nothing", "nothing"},
      {"--ranks 2 --backend mpi", "mpirun"},
      {"--ranks 2 --backend nccl", "NCCL needs GPUs"},
      {"--ranks 2048 --batch-size 2048", "at most 1024"},
      {"--heads 5", "5 does not divide --width 256"},
      {"--patch-size 5", "5 does not divide the 32 pixels"},
  };
  for (const auto& [flags, message] : cases) {
    const Result result = box.run("train --model vit --data absent --device cpu --out run " + flags);
    INFO(flags << "\n" << result.err);
    CHECK(result.status == 2);
    CHECK(contains(result.err, message));
    CHECK_FALSE(contains(result.err, "absent"));
    CHECK(result.out.empty());
    REQUIRE_FALSE(fs::exists(box / "run"));
  }
}

}  // namespace cli_ranks_test
