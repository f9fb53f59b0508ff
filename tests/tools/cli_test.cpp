// Runs the real program.

#include <cmath>
#include <numbers>
#include <sstream>

#include "autograd/ops/elementwise.h"
#include "tests/tools/sandbox.h"

namespace cli_test {

using namespace tessera;
using namespace tessera::test;
namespace fs = std::filesystem;

TEST_CASE("train writes its four files, and config.toml repeats the run", "[device]") {
  const Sandbox box;
  const std::vector<json> metrics = box.train("run", "--steps 14 --eval-every 7 --seed 9007199254740993");
  REQUIRE(metrics.size() == 16);
  CHECK(metrics[7]["step"] == 7);
  CHECK(metrics[15]["step"] == 14);
  CHECK(column(metrics, "top5").size() == 2);
  const std::vector<double> rates = column(metrics, "lr");
  for (int t = 0; t < 14; ++t) {
    const double factor = t < 2 ? (t + 1) / 2.0 : (1 + std::cos(std::numbers::pi * (t - 2) / 12)) / 2;
    CHECK(std::abs(rates.at(t) - 0.05 * factor) < 1e-15);
  }
  require_lines(box.read("run/config.toml"),
                {"seed = 9007199254740993", "nesterov = true", "momentum = 0.9", "weight-decay = 0.0005", "flip = true",
                 "crop-padding = 4", "label-smoothing = 0.1", "shuffle = true"});

  const json summary = json::parse(box.read("run/summary.json"));
  CHECK(summary["resumed_from"] == 0);
  CHECK(summary["top1"] == metrics.back()["top1"]);
  const json& rank = summary["ranks"].at(0);
  CHECK(rank["state_bytes"] == 62006 * 4 * 3);
  CHECK(rank["peak_bytes"] > rank["state_bytes"]);
  CHECK(rank["sent_bytes"] == 0);
  CHECK(summary.at("fallbacks") == json::array());

  box.ok("train --config run/config.toml");
  for (const std::string name : {"metrics.jsonl", "model.safetensors", "config.toml"}) {
    INFO(name);
    CHECK((box.read("runs/convnet-1/" + name) == box.read("run/" + name)));
  }

  const Result again = box.run("train --model mlp --data shapes --out run");
  CHECK(again.status == 2);
  CHECK(contains(again.err, "run already holds a run"));
  CHECK(json_lines(box.read("run/metrics.jsonl")) == metrics);
}

TEST_CASE("eval scores weights as train did, with or without their metadata", "[device]") {
  const Sandbox box;
  const std::string shape = " --model vit --depth 1 --gelu erf --norm-eps 1e-3 --precision bf16 --eval-batch-size 16";
  const json last = box.train("run", shape + " --steps 2 --dropout 0.1 --drop-path 0.1 --recompute").back();
  require_lines(box.read("run/config.toml"), {"optimizer = \"adamw\"", "lr = 0.001", "weight-decay = 0.05"});
  const json expected = {{"top1", last["top1"]}, {"top5", last["top5"]}, {"loss", last["test_loss"]}, {"samples", 16}};
  const std::string eval = "eval --data shapes --eval-batches 1 --deterministic --json" + Sandbox::on_device();
  CHECK(json::parse(box.ok(eval + "--weights run/model.safetensors")) == expected);

  CHECK(box.weights("run").at("head.weight").dtype() == DType::f32);
  save_safetensors(box.weights("run"), box / "bare.safetensors");
  CHECK(json::parse(box.ok(eval + "--weights bare.safetensors" + shape)) == expected);
}

TEST_CASE("The plain recipe depends on nothing but the weights, however the batch is divided", "[device]") {
  const Sandbox box;
  const std::string plain = "--recipe plain --precision fp64 --save-precision fp64 --eval-batches 0 ";
  box.train("start", plain + "--lr 0 --steps 1");
  const std::vector<json> whole = box.train("whole", plain);
  CHECK(column(whole, "lr") == std::vector{0.01, 0.01, 0.01});
  CHECK(whole.size() == 3);
  const std::vector<json> parts =
      box.train("parts", plain + "--seed 5 --init start/model.safetensors --accumulation-steps 4");
  require_lines(box.read("parts/config.toml"), {"micro-batch-size = 2"});
  for (size_t i = 0; i < 3; ++i) CHECK(std::abs(column(parts, "loss").at(i) - column(whole, "loss").at(i)) < 1e-12);
  const Tensor trained = box.weights("whole").at("conv1.weight");
  CHECK(test::relative_error(box.weights("parts").at("conv1.weight"), trained) < 1e-12);
  CHECK(test::relative_error(box.weights("start").at("conv1.weight"), trained) > 1e-6);
}

TEST_CASE("The deit recipe has its schedule, initial weights and decay groups", "[device][heavy]") {
  const Sandbox box;
  const std::string deit = "--recipe deit --model vit --width 16 --patch-size 16 --depth 1 ";
  // W is exactly 2, though 120 times the nearest double to 5/300 need not be.
  const std::vector<json> metrics = box.train("run", deit + "--steps 120 --batch-size 2");
  const auto cosine = [](int t) { return 0.01 + 0.495 * (1 + std::cos(std::numbers::pi * t / 120)); };
  for (int t = 0; t < 120; ++t) {
    const double factor = t < 2 ? 0.001 + (cosine(2) - 0.001) * t / 2 : cosine(t);
    CHECK(std::abs(metrics.at(t)["lr"].get<double>() - 1e-3 * factor) < 1e-17);
  }
  require_lines(box.read("run/config.toml"), {"gelu = \"erf\"", "norm-eps = 1e-05", "weight-decay = 0.05",
                                              "mixup = 0.8", "cutmix = 1", "erase = 0.25", "rand-augment = 2",
                                              "label-smoothing = 0.1", "eval-every = 1000", "checkpoint-every = 5000"});
  const std::string eval = "eval --data shapes --eval-batches 1 --deterministic --json --weights run/model.safetensors";
  CHECK(json::parse(box.ok(eval + Sandbox::on_device()))["loss"] == metrics.back()["test_loss"]);

  // Beside this epsilon the gradients do nothing, which leaves the decay: a factor of 1 - 0.1 * 5.
  box.train("start", deit + "--steps 1 --lr 0");
  box.train("decayed", deit + "--steps 1 --warmup 0 --lr 0.1 --weight-decay 5 --adam-eps 1e30");
  const StateDict start = box.weights("start");
  for (const auto& [name, weights] : box.weights("decayed")) {
    INFO(name);
    const bool decays = name.ends_with(".weight") && !contains(name, "norm");
    require_close(weights, start.at(name) * (decays ? 0.5 : 1));
  }
  CHECK(std::abs(start.at("blocks.0.mlp.fc1.weight").std().item<double>() - 0.02) < 0.002);
  CHECK_FALSE(start.at("blocks.0.attn.qkv.bias").any().item<bool>());

  // A run of 10000 / 9000 batches takes two steps.
  box.ok(
      "train --data shapes --epochs 1 --batch-size 9000 --no-resized-crop --rand-augment 0 --eval-batches 0 --out "
      "long " +
      deit);
  CHECK(box.metrics("long").size() == 2);
}

TEST_CASE("The scaler's flags act, and skipped steps are reported", "[device]") {
  const Sandbox box;
  const std::vector<json> metrics =
      box.train("run",
                "--precision fp16 --half-weights --save-precision fp16 --steps 6 --loss-scale 2^30 "
                "--loss-scale-backoff 2^-30 --loss-scale-min 256 --loss-scale-interval 1 --loss-scale-growth 4 "
                "--loss-scale-hysteresis 3");
  CHECK(column(metrics, "loss_scale") == std::vector<double>{0x1p30, 0x1p30, 0x1p30, 256, 1024, 4096});
  for (size_t i = 0; i < 6; ++i) CHECK(metrics[i]["skipped"] == (i < 3));
  CHECK(contains(box.read("stdout"), "6 steps (3 skipped"));
  CHECK(box.weights("run").at("fc1.weight").dtype() == DType::f16);

  const std::vector<json> layers =
      box.train("layers",
                "--precision fp16 --loss-scale 64 --layer-scale fc1=2^40 conv1=8 --layer-scale auto "
                "--layer-scale-backoff 2^-30");
  CHECK(layers[0]["skipped"] == true);
  CHECK(layers[2]["skipped"] == false);
}

TEST_CASE("A configuration file means the same however it is saved, and flags win") {
  const Sandbox box;
  test::write_file(box / "clean.toml", R"(model = "convnet"
data = "shapes"
steps = 2
batch-size = 8
lr = 0.001
optimizer = "adamw"
flip = false
eval-batches = 0
layer-scale = ["fc1=1024"]
)");
  test::write_file(box / "typed.toml",
                   "\xEF\xBB\xBF# mine\r\nModel = 'ConvNet'\r\ndata='Shapes'\r\nepochs = 50\r\nbatch_size = 8.0\r\n"
                   "lr = 1e-3\r\noptimizer = \"AdamW\"\r\nflip = true\r\neval_batches = \"0\"\r\n"
                   "[layer_scale]\r\nfc1 = 1_024");
  box.ok("train --config clean.toml --deterministic --out clean");
  box.ok("train --config typed.toml --deterministic --out typed --steps=2 --no-flip");
  CHECK(box.read("typed/config.toml") == box.read("clean/config.toml"));
  CHECK(box.read("typed/metrics.jsonl") == box.read("clean/metrics.jsonl"));

  const Result unused = box.run("train --config clean.toml --momentum 0.5 --out unused");
  CHECK(unused.status == 0);
  CHECK(unused.err == "tessera: warning: --momentum has no effect without --optimizer sgd or muon\n");
}

TEST_CASE("Bad input gets status 2 and one message, and leaves no folder") {
  const Sandbox box;
  box.train("other", "--steps 1");
  save_safetensors(box.weights("other"), box / "bare.safetensors");
  const std::vector<std::pair<std::string, std::string>> files = {
      {"key", "\nbatchsize = 8"},           {"syntax", "model = convnet"},
      {"table", "[train]\nlr = 1"},         {"twice", "batch_size = 1\nbatch-size = 2"},
      {"value", "lr = \"0,05\""},           {"wide", std::string("\xFF\xFEl\0r\0", 6)},
      {"pasted", "steps = 1\rlr\u00A0= 1"}, {"nested", "config = 'a.toml'"},
      {"long", std::string(2'000'000, '#')}};
  for (const auto& [name, text] : files) test::write_file(box / name, text);

  const std::string train = "train --model convnet --data shapes --steps 1 --out run ";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"trian", "did you mean train?"},
      {"train --out run", "--model is required"},
      {train + "--epoch 3", "unknown flag --epoch; did you mean --epochs?"},
      {train + "--learning_rate=3", "did you mean --lr?"},
      {train + "stray", "'stray' follows no flag"},
      {train + "--lr", "--lr: a value must follow it"},
      {train + "--lr --flip", "--lr: a value must follow it"},
      {train + "--lr -1", "--lr: -1 is out of range; it must be at least 0"},
      {train + "--lr nan", "'nan' is not a finite number"},
      {train + "--steps 1.5", "1.5 is not a whole number"},
      {train + "--seed 1e30", "too large"},
      {train + "--epochs 1", "--epochs and --steps"},
      {train + "--model resnet", "use one of mlp, convnet, resnet9, vit, vit-small"},
      {train + "--mode jit", "'jit' is not available; use one of eager, graph"},
      {train + "--device tpu", "use cpu, cuda or cuda:N"},
      {train + "--device cuda:99", "cuda:99"},
      {train + "--batch-size 10001", "more than the 10000 training images"},
      {train + "--micro-batch-size 48", "48 does not divide --batch-size 128"},
      {train + "--batch-size 8 --micro-batch-size 2 --accumulation-steps 3", "8 is not --micro-batch-size 2 times"},
      {train + "--layer-scale fc9=8", "no module 'fc9'; it has conv1, conv2, fc1"},
      {train + "--layer-scale fc1", "neither auto nor NAME=X"},
      {train + "--precision fp16 --loss-scale-max 8", "65536 is not between"},
      {train + "--data cifar-10", "did you mean cifar10?"},
      {train + "--data other", "other"},
      {train + "--init missing", "missing"},
      {train + "--model mlp --init bare.safetensors", "bare.safetensors does not fit --model mlp"},
      {train + "--out key", "key is a file"},
      {train + "--out key/run", "cannot create the folder key/run"},
      {train + "--config missing", "cannot read missing"},
      {train + "--config other", "cannot read other"},
      {train + "--config key", "key:2: unknown key batchsize; did you mean batch-size?"},
      {train + "--config syntax", "syntax:1: `model = convnet` is not TOML"},
      {train + "--config table", "[train] is a table"},
      {train + "--config twice", "are one key"},
      {train + "--config value", "value:1: lr: '0,05' is not a finite number"},
      {train + "--config wide", "UTF-16"},
      {train + "--config pasted", "pasted:2: the line has a no-break space"},
      {train + "--config nested", "cannot name another"},
      {train + "--config long", "over 1 MiB"},
      {"eval --model mlp", "--weights is required"},
      {"eval --weights bare.safetensors", "--model is required"},
      {"eval --model mlp --weights key", "key"},
      {"bench", "no model"},
      {"bench mlp:0", "'mlp:0' is not MODEL:BATCH"},
      {"bench convnet:1 lenet:1", "'lenet' is not available"},
  };
  for (const auto& [arguments, message] : cases) {
    const Result result = box.run(arguments);
    INFO(arguments << "\n" << result.err);
    CHECK(result.status == 2);
    CHECK(contains(result.err, message));
    CHECK(result.err.rfind("tessera: ") == 0);
    CHECK(result.out.empty());
    REQUIRE_FALSE(fs::exists(box / "run"));
  }
}

TEST_CASE("A run that diverges gets status 1, the step, and valid metrics", "[device]") {
  const Sandbox box;
  const std::string train = "train --model convnet --data shapes --recipe plain --batch-size 8 --lr 1e30";
  const Result result = box.run(train + Sandbox::on_device() + "--out run");
  CHECK(result.status == 1);
  CHECK(contains(result.err, "NaN at step 2 "));
  const std::vector<json> metrics = json_lines(box.read("run/metrics.jsonl"));
  REQUIRE(metrics.size() == 11);
  CHECK(metrics.back()["loss"].is_null());
  CHECK_FALSE(fs::exists(box / "run/model.safetensors"));

  CHECK(box.run(train + Sandbox::on_device() + "--out saved --checkpoint-every 1").status == 1);
  CHECK(contains(box.ok("export saved --out good.safetensors"), "step 1 "));

  const Result traced = box.run(train + Sandbox::on_device() + "--out traced --detect-anomaly");
  CHECK(traced.status == 1);
  CHECK(contains(traced.err, "conv2"));
}

TEST_CASE("bench prints the reference's lines", "[device]") {
  const std::vector<json> lines = json_lines(Sandbox().ok("bench mlp:64 --json --mode eager" + Sandbox::on_device()));
  REQUIRE(lines.size() == 1);
  const json& row = lines[0];
  CHECK(row["model"] == "mlp");
  CHECK(row["batch"] == 64);
  CHECK(row["mode"] == "eager");
  CHECK(row.contains("startup_s"));
  CHECK(row.contains("peak_mib") == test::device().is_cuda());
  // The weights, their gradients and their momentum, in f32.
  CHECK(row.value("peak_bytes", int64_t{0}) >= 3 * 4 * (3072 * 1000 + 1000 * 1000 + 1000 * 10));
  // Three products for each layer, but the images need no gradient. Both figures are rounded.
  const double flops = 64 * 2.0 * (2 * 3072 * 1000 + 3 * 1000 * 1000 + 3 * 1000 * 10);
  const double tflops = flops / row["step_ms"].get<double>() / 1e9;
  CHECK(std::abs(row["tflops"].get<double>() - tflops) <= 0.00051 + tflops * 0.002);
}

TEST_CASE("info, --version and --help describe the program, and the manual has every flag") {
  const Sandbox box;
  const json info = json::parse(box.ok("info --json"));
  CHECK(box.ok("--version") == "tessera " + info["Tessera"].get<std::string>() + "\n");
  CHECK(info["Default device"] == to_string(default_device()));
  CHECK(contains(box.ok("info"), "oneDNN"));
  CHECK(box.run("").status == 2);

  const std::string overview = box.ok("--help");
  const std::string manual = test::read_file(test::source_dir() / "docs/cli.md");
  for (const std::string command : {"train", "eval", "generate", "export", "bench", "plan", "info", "doctor"}) {
    CHECK(contains(overview, "\n  " + command));
    std::istringstream help(box.ok(command + " --help"));
    for (std::string line; std::getline(help, line);) {
      INFO(line);
      CHECK(line.size() <= 100);
      if (!line.starts_with("  --")) continue;
      const size_t start = line.starts_with("  --[no-]") ? 9 : 4;
      CHECK(contains(manual, "--" + line.substr(start, line.find(' ', start) - start)));
    }
  }
}

}  // namespace cli_test
