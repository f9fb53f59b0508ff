// The program in graph mode against itself in eager mode, and its profiles.

#include <fmt/core.h>

#include "autograd/ops/creation.h"
#include "data/image_file.h"
#include "tests/support/graphs.h"
#include "tests/tools/sandbox.h"

namespace cli_graph_test {

using namespace tessera;
using namespace tessera::test;

namespace {

void require_modes_match(const std::string& flags) {
  INFO(flags);
  const Sandbox box;
  for (const std::string mode : {"eager", "graph"}) {
    box.ok(fmt::format("train --data shapes --eval-batches 0 --checkpoint-every 0 --share-gpus{}{} --mode {} --out {}",
                       Sandbox::on_device(), flags, mode, mode));
  }
  const auto losses = [&](const std::string& mode) { return from_vector(column(box.metrics(mode), "loss")); };
  REQUIRE_AS_EAGER(losses("graph"), losses("eager"), 2e-2);
  const StateDict eager = box.weights("eager");
  for (const auto& [name, weights] : box.weights("graph")) {
    INFO(name);
    if (device().is_cpu() || weights.dim() > 1) REQUIRE_AS_EAGER(weights, eager.at(name), 0.1);
  }
}

}  // namespace

TEST_CASE("Every bundled model trains alike in both modes", "[device][heavy]") {
  for (const std::string model : {"mlp", "convnet --precision bf16", "resnet9", "resnet18 --image-size 32", "speedrun",
                                  "vit --depth 2 --dropout 0.1 --precision fp16 --loss-scale 64 --layer-scale auto",
                                  "vit-small --depth 1 --image-size 32 --recipe deit --precision bf16 --half-weights",
                                  "vit-base --depth 1 --image-size 32"}) {
    require_modes_match("--steps 6 --batch-size 4 --model " + model);
  }
  if (device().is_cuda()) require_modes_match("--steps 6 --batch-size 4 --model convnet --autotune");
}

TEST_CASE("The shipped graph configurations train alike in both modes", "[device][heavy]") {
  for (const std::string name : {"vit-dp2-tp2", "vit-dp2-pp2", "vit-dp4-zero3", "vit-dp2-tp2-pp2-zero3"}) {
    const Sandbox box;
    std::filesystem::copy_file(source_dir() / "examples/configs" / (name + ".toml"), box / "run.toml");
    REQUIRE(contains(box.read("run.toml"), "mode = \"graph\""));
    require_modes_match("--config " + (box / "run.toml").string() + " --model vit --width 24 --heads 6 --patch-size 8");
  }
}

TEST_CASE("The speedrun scores alike in both modes, with its views, an average and a short last batch",
          "[device][heavy]") {
  const Sandbox box;
  for (int index = 0; index < 16; ++index) {
    const auto folder = box / (index < 9 ? "photos/train" : "photos/val") / std::to_string(index % 2);
    std::filesystem::create_directories(folder);
    data::write_png(randint(0, 256, {3, 32, 32}).to(DType::u8), folder / fmt::format("{}.png", index));
  }
  const std::string ranks = GENERATE("1", "2");
  for (const std::string mode : {"eager", "graph"}) {
    box.ok(
        fmt::format("train --model speedrun --data photos --epochs 3 --batch-size 4 --eval-batch-size 2 --eval-every 4 "
                    "--average-decay 0.5 --precision fp32 --share-gpus --ranks {} --mode {} --out {}{}",
                    ranks, mode, mode, Sandbox::on_device()));
  }
  for (const std::string key : {"loss", "test_loss", "average_loss"}) {
    const auto values = [&](const std::string& mode) { return from_vector(column(box.metrics(mode), key)); };
    REQUIRE(values("eager").numel() == (key == "loss" ? 6 : 2));
    REQUIRE_AS_EAGER(values("graph"), values("eager"), 2e-2);
  }
}

TEST_CASE("The default mode is graph on a CPU, unless a flag needs the host") {
  const Sandbox box;
  const auto mode = [&](const std::string& flags) {
    return json::parse(box.ok("bench convnet:2 --device cpu --json " + flags))["mode"];
  };
  CHECK(mode("") == "graph");
  CHECK(mode("--mode eager") == "eager");
  for (const std::string flag : {"--offload", "--detect-anomaly"}) {
    const Result refused = box.run(Sandbox::training("refused", "--model convnet --mode graph " + flag));
    CHECK(refused.status == 2);
    CHECK(contains(refused.err, "graph cannot be used with " + flag));
    box.train(flag.substr(2), "--model convnet --steps 6 " + flag);
  }
}

TEST_CASE("--profile prints tables and saves a trace, for a run of any length", "[device]") {
  const Sandbox box;
  const auto [steps, covered, count] =
      GENERATE(table<std::string, std::string, int>({{"1", "1 to 1", 1}, {"8", "7 to 8", 2}, {"20", "7 to 16", 10}}));
  const std::string out = box.ok(Sandbox::training("run", "--model convnet --profile --steps " + steps));
  CHECK(contains(out, "The profile of steps " + covered));
  CHECK(contains(out, "conv2 (backward)"));
  CHECK(contains(out, "\nfc1  "));
  const json events = json::parse(box.read("run/profile.json"))["traceEvents"];
  CHECK(std::ranges::count_if(events, [](const json& event) {
          return event["name"] == "Conv2d" || event["name"] == "Conv2dReluPool";
        }) == 2 * count);
}

TEST_CASE("bench --profile keeps its JSON apart from the tables", "[device]") {
  const Sandbox box;
  const Result result = box.run("bench convnet:2 --json --profile" + Sandbox::on_device());
  CHECK(json::parse(result.out)["model"] == "convnet");
  CHECK(contains(result.err, "Conv2dWeightGrad"));
  CHECK(json::parse(box.read("convnet-2.profile.json"))["traceEvents"].size() > 100);
}

}  // namespace cli_graph_test
