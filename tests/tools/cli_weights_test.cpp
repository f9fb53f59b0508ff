// The program on weights as other tools save them.

#include "data/image_file.h"
#include "nn/models/vit.h"
#include "tests/nn/parity.h"
#include "tests/nn/saved_weights.h"
#include "tests/tools/sandbox.h"

namespace cli_weights_test {

using namespace tessera;
using namespace tessera::test;
namespace fs = std::filesystem;

namespace {

const std::string model = " --model vit-base --image-size 8 --patch-size 4 --width 8 --heads 2 --depth 2 ";
const std::string eval = "eval --data shapes --eval-batches 1 --eval-batch-size 16 --json" + model + "--weights ";

/// For the ten classes of `shapes`.
StateDict vit_weights() {
  return nn::models::ViT({.image_size = 8, .patch_size = 4, .width = 8, .depth = 2, .num_heads = 2}).state_dict();
}

void require_refusal(const Result& result, const std::vector<std::string>& parts) {
  INFO(result.err);
  CHECK(result.status == 2);
  for (const std::string& part : parts) CHECK(contains(result.err, part));
}

}  // namespace

TEST_CASE("--weights and --init read shards and wrapped names") {
  const Sandbox box;
  const StateDict weights = vit_weights();
  save_safetensors(weights, box / "whole.safetensors");
  save_shards(renamed(weights, "", "_orig_mod.module."), box / "shards", 3);
  const std::string expected = box.ok(eval + "whole.safetensors");
  for (const char* path : {"shards", "shards/model.safetensors", "shards/model.safetensors.index.json", "."}) {
    CHECK(box.ok(eval + path) == expected);
  }

  CHECK_FALSE(contains(box.ok(Sandbox::training("run", model + "--init shards --lr 0 --ranks 2 --zero 3")), "head"));
  const StateDict trained = box.weights("run");
  for (const auto& [name, tensor] : weights) require_close(trained.at(name), tensor, {.atol = 0});

  // Shards bring their recorded settings too.
  save_shards(trained, box / "again", 2, load_safetensors_metadata(box / "run/model.safetensors"));
  box.ok("eval --data shapes --eval-batches 1 --weights again");

  require_refusal(box.run(eval + "shards/" + shard_name(1, 3)), {"one shard of several", "give the folder"});
  fs::remove(box / "shards" / shard_name(3, 3));
  require_refusal(box.run(Sandbox::training("none", model + "--init shards")), {"lacks 1 of its 3", shard_name(3, 3)});
  CHECK_FALSE(fs::exists(box / "none"));
}

TEST_CASE("--init gives a backbone a new head and says so, and eval and predict refuse it") {
  const Sandbox box;
  const StateDict published = read_fixture("published", "vit/weights/");
  const StateDict body = without(nn::models::vit_weights_from_transformers(published), "head.");
  save_safetensors(renamed(body, "", "module."), box / "timm");
  save_safetensors(renamed(renamed(published, "vit.", ""), "classifier.", "pooler.dense."), box / "ViTModel");
  data::write_png(zeros({3, 8, 8}).to(DType::u8), box / "a.png");
  box.ok(Sandbox::training("fresh", model + "--lr 0"));

  for (const auto& [name, layout] : {std::pair{"timm", ""}, {"ViTModel", "--ranks 2 --pp 2"}}) {
    fs::remove_all(box / "run");
    CHECK(contains(box.ok(Sandbox::training("run", fmt::format("{}--lr 0 --init {} {}", model, name, layout))),
                   "--init has no classifier, so the model gets a new head"));
    const StateDict trained = box.weights("run");
    for (const auto& [key, tensor] : body) require_close(trained.at(key), tensor, {.atol = 0});
    CHECK(equal(trained.at("head.weight"), box.weights("fresh").at("head.weight")));
    require_refusal(box.run(eval + name), {"is a backbone", "--init"});
    require_refusal(box.run(fmt::format("predict a.png{}--weights {}", model, name)), {"is a backbone"});
  }

  // Only the head may be missing.
  save_safetensors(without(body, "norm."), box / "less");
  require_refusal(box.run(Sandbox::training("none", model + "--init less")), {"missing: norm.weight, norm.bias"});
  require_refusal(box.run(eval + "timm --depth 3"), {"does not fit", "blocks.2"});
}

TEST_CASE("Weights whose config.json gives another number of attention heads are refused") {
  const Sandbox box;
  save_shards(read_fixture("published", "vit/weights/"), box / "vit", 2);
  write_file(box / "vit/config.json", R"({"hidden_size": 8, "num_attention_heads": 2})");
  data::write_png(zeros({3, 8, 8}).to(DType::u8), box / "a.png");
  box.ok("predict a.png --weights vit" + model);
  require_refusal(box.run("predict a.png --weights vit" + model + "--heads 4"), {"has 4", "pass --heads 2"});
  require_refusal(box.run(Sandbox::training("none", model + "--init vit --heads 1")), {"pass --heads 2"});
}

TEST_CASE("eval and predict take what no shape shows from the files beside published weights") {
  const Sandbox box;
  save_shards(read_fixture("published", "vit/weights/"), box / "vit", 2);
  data::write_png(randint(0, 256, {3, 8, 8}).to(DType::u8), box / "a.png");
  const std::string predict =
      "predict a.png --json --weights vit --model vit-base --image-size 8 --patch-size 4 --width 8 --depth 2 ";
  const std::string usual = box.ok(predict + "--heads 2");
  const std::string expected = box.ok(predict + "--heads 2 --gelu tanh --norm-eps 0.01 --normalize imagenet");
  REQUIRE(expected != usual);

  json config = {{"hidden_size", 8}, {"num_attention_heads", 2}, {"hidden_act", "gelu_new"}, {"layer_norm_eps", 0.01}};
  json preprocessor = {{"image_mean", {0.485, 0.456, 0.406}}, {"image_std", {0.229, 0.224, 0.225}}};
  const auto run = [&](const std::string& flags) {
    write_file(box / "vit/config.json", config.dump());
    write_file(box / "vit/preprocessor_config.json", preprocessor.dump());
    return box.run(predict + flags);
  };
  CHECK(run("").out == expected);
  CHECK(run("--heads 2 --gelu erf --norm-eps 1e-12 --normalize half").out == usual);

  preprocessor["do_normalize"] = false;
  CHECK(contains(run("").err, "no --normalize"));
  config["hidden_act"] = "relu";
  require_refusal(run(""), {"config.json", "relu", "--gelu"});
  CHECK(run("--gelu erf").status == 0);

  // As timm saves them.
  fs::remove(box / "vit/preprocessor_config.json");
  write_file(box / "vit/config.json",
             R"({"pretrained_cfg": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}})");
  CHECK(box.ok(predict + "--heads 2 --gelu tanh --norm-eps 0.01") == expected);
}

TEST_CASE("report writes no page under the name of another format") {
  const Sandbox box;
  box.ok(Sandbox::training("run", model));
  const std::string weights = box.read("run/model.safetensors");
  for (const std::string name : {"report.PDF", "run/model.safetensors"})
    require_refusal(box.run("report run --eval-batches 0 --out " + name), {"writes only HTML", ".html"});
  CHECK_FALSE(fs::exists(box / "report.PDF"));
  CHECK((box.read("run/model.safetensors") == weights));
}

TEST_CASE("--save-precision fp16 fails with status 1 for weights beyond its range") {
  const Sandbox box;
  const StateDict weights = vit_weights();
  weights.at("head.bias").fill_(1e5);
  save_safetensors(weights, box / "large");
  for (const std::string layout : {"", "--ranks 2 --zero 3"}) {
    fs::remove_all(box / "run");
    const Result result =
        box.run(Sandbox::training("run", fmt::format("{}--init large --lr 0 --save-precision fp16 {}", model, layout)));
    INFO(result.err);
    CHECK(result.status == 1);
    CHECK(contains(result.err, "head.bias"));
    // Whatever stands in its place is finite.
    if (fs::exists(box / "run/model.safetensors"))
      require_close(box.weights("run").at("head.bias"), weights.at("head.bias"));
  }
}

}  // namespace cli_weights_test
