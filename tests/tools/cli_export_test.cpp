// Which checkpoint `tessera export` takes, and what it refuses.
#include <cmath>
#include <span>

#include "autograd/ops.h"
#include "distributed/checkpoint.h"
#include "nn/linear.h"
#include "tests/tools/sandbox.h"

namespace cli_export_test {

using namespace tessera;
using namespace tessera::test;
namespace fs = std::filesystem;

namespace {

struct Scores {
  std::vector<double> by_step{0.5, 0.75, 0.25, 0.625};  ///< From step 1.
  bool higher_is_better = true;
  bool records_best = true;  ///< As a Trainer does.
};

/// The folder "run", with a checkpoint for each score. The one weight is `scale` times the step.
void save_run(const Sandbox& box, const Scores& scores = {}, double scale = 1) {
  nn::Linear model(1, 1, {.bias = false});
  StateDict best;
  dist::Checkpointer checkpoints(box / "run/checkpoints", {},
                                 {.keep_last = 0, .higher_is_better = scores.higher_is_better});
  checkpoints.add("model", model);
  if (scores.records_best) checkpoints.add("best", best);
  for (int64_t step = 1; step <= std::ssize(scores.by_step); ++step) {
    const std::span so_far(scores.by_step.data(), step);
    const double best_score = scores.higher_is_better ? std::ranges::max(so_far) : std::ranges::min(so_far);
    best["score"] = full({}, best_score, {.dtype = DType::f64});
    model.load_state_dict({{"weight", full({1, 1}, scale * static_cast<double>(step))}});
    checkpoints.save(step, {.score = so_far.back()});
  }
  checkpoints.wait();
}

fs::path checkpoint(const Sandbox& box, int step) {
  return box / ("run/checkpoints/step-0000000" + std::to_string(step));
}

double exported_weight(const Sandbox& box, const std::string& file = "out") {
  return load_safetensors(box / file).at("weight").item<double>();
}

}  // namespace

TEST_CASE("export --best takes the lowest score where lower is better") {
  const Sandbox box;
  const bool higher_is_better = GENERATE(true, false);
  save_run(box, {.higher_is_better = higher_is_better, .records_best = GENERATE(true, false)});
  box.ok("export run --best --out out");
  CHECK(exported_weight(box) == (higher_is_better ? 2 : 3));
}

TEST_CASE("export --best takes the lowest loss of a run that the first release saved") {
  const Sandbox box;
  fs::copy(source_dir() / "tests/fixtures/checkpoint_v1_average", box / "run", fs::copy_options::recursive);
  CHECK(contains(box.ok("export run --best --out out"), "step 1 "));
}

TEST_CASE("export --best refuses when the best checkpoint is damaged") {
  const Sandbox box;
  const int best = GENERATE(2, 4);
  save_run(box, {.by_step = {0.5, 0.75, 0.25, best == 4 ? 0.875 : 0.625}});
  const fs::path file = checkpoint(box, best) / GENERATE("manifest.json", "rank-00000.safetensors");
  GENERATE(true, false) ? fs::resize_file(file, 20) : static_cast<void>(fs::remove(file));
  write_file(box / "out", "earlier");
  const Result result = box.run("export run --best --out out");
  CHECK(result.status == 2);
  CHECK(contains(result.err, checkpoint(box, best).filename()));
  CHECK(contains(result.err, "damaged"));
  CHECK(box.read("out") == "earlier");
}

TEST_CASE("export --best warns of a checkpoint that it could not compare") {
  const Sandbox box;
  const auto exported_with_warning = [&](const std::string& warning) {
    const Result result = box.run("export run --best --out out");
    CHECK(result.status == 0);
    CHECK(contains(result.err, warning));
    return exported_weight(box);
  };
  SECTION("another is damaged") {
    save_run(box);
    fs::resize_file(checkpoint(box, 4) / "manifest.json", 20);
    CHECK(exported_with_warning("step-00000004") == 2);
  }
  SECTION("nothing tells which was the best") {
    save_run(box, {.records_best = false});
    fs::resize_file(checkpoint(box, 2) / "manifest.json", 20);
    CHECK(exported_with_warning("step-00000002") == 4);
  }
  SECTION("the best was deleted") {
    save_run(box);
    fs::remove_all(checkpoint(box, 2));
    CHECK(exported_with_warning("best score, 0.75,") == 4);
  }
}

TEST_CASE("export fails with status 1 on weights that the file cannot hold") {
  const Sandbox box;
  const double scale = GENERATE(20000.0, HUGE_VAL);
  save_run(box, {}, scale);
  write_file(box / "out", "earlier");
  const Result result = box.run("export run --save-precision fp16 --out out");
  CHECK(result.status == 1);
  CHECK(contains(result.err, "weight'"));
  CHECK(box.read("out") == "earlier");
  CHECK(box.run("export run --save-precision bf16 --out out").status == (std::isfinite(scale) ? 0 : 1));
}

TEST_CASE("export says what to do with weights that are no checkpoint") {
  const Sandbox box;
  fs::create_directory(box / "run");
  write_file(box / "run/model.safetensors", "weights");
  const Result of_folder = box.run("export run --out out");
  CHECK(of_folder.status == 2);
  CHECK(contains(of_folder.err, "copy run/model.safetensors"));
  const Result of_file = box.run("export run/model.safetensors --out out");
  CHECK(of_file.status == 2);
  CHECK(contains(of_file.err, "give a run's folder"));
}

TEST_CASE("export refuses a name that promises another format") {
  const Sandbox box;
  save_run(box);
  for (const std::string name : {"m.pt", "m.bin", "m.PTH", "m.ckpt", "m.npz", "m.gguf", "m.h5", "m.pth.tar",
                                 "m.safetensors.gz", "run/config.toml"}) {
    INFO(name);
    write_file(box / name, "earlier");
    const Result result = box.run("export run --out " + name);
    CHECK(result.status == 2);
    CHECK(contains(result.err, ".safetensors'"));
    CHECK(box.read(name) == "earlier");
  }
  for (const std::string name : {"m", "m.safetensors", "m.pt.safetensors", "m.st", "m-v1.5", "m.best"}) {
    box.ok("export run --out " + name);
    CHECK(exported_weight(box, name) == 4);
  }
  CHECK(box.run("export run --out run/checkpoints/step-00000001/rank-00000.safetensors").status == 2);
}

TEST_CASE("export writes a run's model as ONNX") {
  const Sandbox box;
  box.train("run", "--model mlp --steps 1");
  if (contains(box.run("export run --out a.onnx").err, "without protozero")) SKIP("built without protozero");
  const std::string said = box.ok("export run --out a.onnx");
  CHECK(said.starts_with("the model of step 1 is in a.onnx\n"));
  CHECK(contains(said, "logits: f32 [batch, 10]"));
  CHECK(contains(said, "images: f32 [batch, 3, 32, 32]"));
  const std::string file = box.read("a.onnx");
  const Tensor head = box.weights("run").at("fc3.weight");
  CHECK(contains(file, {static_cast<const char*>(head.data_ptr()), head.numel() * sizeof(float)}));
  CHECK(contains(file, "[\"disc\",\"ring\","));
  for (const fs::directory_entry& entry : fs::directory_iterator(box / ""))
    CHECK(entry.path().extension() != ".safetensors");

  CHECK(box.run("export run --save-precision fp16 --out b.onnx").status == 2);
  CHECK(contains(box.run("export run --out absent/b.onnx").err, "absent/b.onnx'"));
  fs::remove_all(box / "run/checkpoints");
  for (const std::string source : {"run", "run/model.safetensors"}) {
    box.ok("export " + source + " --out b.ONNX");
    CHECK((box.read("b.ONNX") == file));
    CHECK(box.run("export " + source + " --best --out b.onnx").status == 2);
  }
}

TEST_CASE("export cannot write ONNX for a model that it does not know") {
  const Sandbox box;
  save_run(box);
  const Result result = box.run("export run --out m.onnx");
  CHECK(result.status == 2);
  CHECK(contains(result.err, "nn::export_onnx"));
  CHECK_FALSE(fs::exists(box / "m.onnx"));
}

}  // namespace cli_export_test
