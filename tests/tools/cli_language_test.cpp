// Language models through the real program.

#include <cmath>

#include "autograd/ops.h"
#include "data/corpus.h"
#include "distributed/pretrained.h"
#include "optim/sgd.h"
#include "tests/tools/language_run.h"
#include "tests/tools/reference_run.h"

namespace cli_language_test {

using namespace tessera;
using namespace tessera::test;
namespace fs = std::filesystem;

namespace {

const std::string exact = " --device cpu --precision fp64 --save-precision fp64 --batch-size 4 --lr 0.01";

void require_same(const std::vector<json>& actual, const std::vector<json>& expected, double bound) {
  for (const std::string key : {"step", "loss", "lr", "test_loss"}) {
    INFO(key);
    require_close(from_vector(column(actual, key)), from_vector(column(expected, key)), {.rtol = 0, .atol = bound});
  }
}

double loss_of(const json& scores) { return scores["loss"].get<double>(); }

}  // namespace

TEST_CASE("language: one command fine-tunes a folder with LoRA on four ranks, and export merges the result") {
  const LanguageSandbox box;
  const auto base_files = box.files_in("base");
  const std::string printed =
      box.ok("train --model base/ --data chats.jsonl --lora-rank 8 --ranks 4 --zero 3 --device cpu --out runs/mine");
  // Four layers adapt q_proj [32, 32] and v_proj [16, 32].
  CHECK(contains(printed, fmt::format("trains {} of the parameters", 4 * 8 * (32 + 32 + 32 + 16))));
  CHECK(contains(printed, " tokens/s"));
  CHECK(box.files_in("base") == base_files);
  CHECK_FALSE(fs::exists(box / "runs/mine/model.safetensors"));
  CHECK(box.read("runs/mine/tokenizer.json") == base_files.at("tokenizer.json"));
  const json adapter = json::parse(box.read("runs/mine/adapter_config.json"));
  CHECK(adapter["r"] == 8);
  CHECK(fs::equivalent(adapter["base_model_name_or_path"].get<std::string>(), box / "base"));

  const std::string config = box.read("runs/mine/config.toml");
  require_lines(config, {"optimizer = \"adamw\"", "lr = 0.0005", "beta2 = 0.95", "weight-decay = 0.1", "clip-norm = 1",
                         "batch-size = 8", "seq-len = 128", "holdout = 0.05", "lora-rank = 8"});
  for (const char* key : {"flip", "normalize", "cache-gb", "label-smoothing"}) CHECK_FALSE(contains(config, key));

  const json summary = box.summary("runs/mine");
  const auto test_loss = summary["test_loss"].get<double>();
  CHECK(std::abs(summary["perplexity"].get<double>() / std::exp(test_loss) - 1) < 1e-12);
  CHECK(std::abs(summary["tokens_per_second"].get<double>() / summary["samples_per_second"].get<double>() - 128) <
        1e-9);
  CHECK(test_loss < loss_of(box.eval("--device cpu --weights base --data chats.jsonl --holdout 0.05")) - 1e-3);
  CHECK(std::abs(loss_of(box.eval("--device cpu --weights runs/mine")) - test_loss) < 1e-5);

  box.ok("report runs/mine");
  for (const char* part : {"Perplexity", "in tokens a second", "LoRA of rank 8"}) {
    CHECK(contains(box.read("report.html"), part));
  }
  CHECK_FALSE(contains(box.read("report.html"), "Top-1"));

  box.ok("export runs/mine --out merged");
  box.ok("export runs/mine --best --no-merge --out adapter");
  box.ok("export runs/mine/checkpoints --out merged.safetensors");
  CHECK(box.read("merged/tokenizer.json") == base_files.at("tokenizer.json"));
  CHECK(box.read("merged.safetensors") == box.read("merged/model.safetensors"));

  // An adapter needs its base, and a merged model does not.
  fs::rename(box / "base", box / "moved");
  const Result lost = box.run("eval --weights runs/mine");
  CHECK(lost.status == 2);
  CHECK(contains(lost.err, "give that folder with --model"));
  for (const std::string weights : {"merged", "adapter --model moved"}) {
    INFO(weights);
    CHECK(std::abs(loss_of(box.eval("--device cpu --weights " + weights)) - test_loss) < 1e-5);
  }
}

TEST_CASE("language: the plain recipe takes consecutive tokens, and its folder loads") {
  const std::string fixture = GENERATE("llama", "gpt2");
  const Sandbox box;
  fs::copy(source_dir() / "tests/fixtures/language" / fixture, box / "base");
  manual_seed(1);
  // The end token, 2, is among these, and must mask nothing.
  const Tensor ids = randint(0, 8, {(6 * 16) + 1});
  data::save_tokens(ids.to_vector<int64_t>(), box / "ids.bin", 512);
  box.ok(
      "train --model base --data ids.bin --recipe plain --seq-len 16 --batch-size 2 --device cpu --precision fp64 "
      "--save-precision fp64 --out run");
  const std::vector<json> metrics = box.metrics("run");
  REQUIRE(metrics.size() == 3);

  nn::CausalLM model(nn::CausalLMConfig::from_file(box / "base"));
  model.to(DType::f64);
  dist::load_pretrained(model, box / "base");
  optim::SGD optimizer(model.parameters(), {.lr = 0.01, .momentum = 0.9});
  for (int64_t step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    const Tensor logits = model(ids.narrow(0, 32 * step, 32).reshape({2, 16}));
    const Tensor loss = cross_entropy(logits.flatten(0, 1), ids.narrow(0, (32 * step) + 1, 32));
    CHECK(std::abs(loss.item<double>() - loss_of(metrics[step])) < 1e-10);
    loss.backward();
    optimizer.step();
  }

  box.ok("export run/checkpoints --save-precision fp64 --out exported");
  for (const char* folder : {"run", "exported"}) {
    nn::CausalLM trained(nn::CausalLMConfig::from_file(box / folder));
    trained.to(DType::f64);
    dist::load_pretrained(trained, box / folder);
    require_close(trained(ids.narrow(0, 0, 16).unsqueeze(0)), model(ids.narrow(0, 0, 16).unsqueeze(0)), {.atol = 1e-9});
  }
}

TEST_CASE("language: every layout matches one rank") {
  const LanguageSandbox box(40);
  write_file(box / "story.txt", "The lamp was lit at dusk, and the keeper climbed the stairs to wind the clock.\n");
  const Reference reference(box, "train --model base --data chats.jsonl story.txt --steps 3 --optimizer sgd" + exact);
  for (const char* layout :
       {"--dp 2 --tp 2 --pp 2 --zero 3 --mode graph", "--tp 4 --sequence-parallel --recompute",
        "--pp 2 --pp-schedule interleaved --micro-batch-size 1 --mode eager", "--ranks 2 --zero 2 --offload",
        "--cp 4 --zero 3 --whole-tensor-size 0 --mode graph", "--cp 2 --tp 2 --pp 2 --sequence-parallel"}) {
    reference.require_match(layout, in_fp64);
  }
}

TEST_CASE("language: a run resumes on another layout, with or without LoRA") {
  const std::string lora = GENERATE("", " --lora-rank 2 --lora-targets all-linear --lora-dropout 0.1");
  const LanguageSandbox box(40);
  const std::string flags = exact + lora + " --schedule constant --warmup 0 --eval-every 2";
  const std::vector<json> whole = box.fine_tune("whole", flags + " --steps 4");
  box.fine_tune("run", flags + " --steps 2 --ranks 2 --zero 3");

  fs::rename(box / "base", box / "moved");
  const std::string resume = "train --out run --resume --model moved --eval-every 2 --device cpu --save-precision fp64";
  CHECK(contains(box.ok(resume + " --steps 4 --pp 2"), "resuming from step 2"));
  require_same(box.metrics("run"), whole, 1e-8);
  CHECK(contains(box.ok("train --out run --resume"), "has already finished"));
  const json earlier = box.eval("--device cpu --weights run/earlier-1 --model moved");
  CHECK(std::abs(loss_of(earlier) - column(whole, "test_loss").front()) < 1e-8);

  const auto require_refusal = [&](const std::string& more, const std::string& message) {
    const Result result = box.run(resume + " --steps 6 " + more);
    INFO(more << "\n" << result.err);
    CHECK(result.status == 2);
    CHECK(contains(result.err, message));
  };
  require_refusal("--seq-len 64", "--seq-len 64 (was 128)");
  write_file(box / "other.jsonl", chat_lines(41));
  require_refusal("--data other.jsonl", "data");
  json config = json::parse(box.read("moved/config.json"));
  config["rms_norm_eps"] = 0.1;
  write_file(box / "moved/config.json", config.dump());
  require_refusal("", "moved/config.json is not the config.json that the run in run began with");
}

TEST_CASE("language: the defaults follow the model, the ranks and the amount of data") {
  const LanguageSandbox box(6);
  box.fine_tune("few", " --device cpu --steps 1 --ranks 3");
  require_lines(box.read("few/config.toml"), {"lr = 5e-05", "eval-batches = 0"});
  CHECK(contains(box.read("stdout"), "nothing is held out"));

  // A repeated --data replaces the earlier one.
  fs::remove(box / "base/model.safetensors");
  write_file(box / "story.txt", std::string(300, '7'));  // All but the last are inputs.
  box.fine_tune("scratch", " --device cpu --steps 1 --holdout 0 --data story.txt");
  CHECK(contains(box.read("stdout"), "training starts from random ones"));
  CHECK(contains(box.read("stdout"), "299 tokens"));
  require_lines(box.read("scratch/config.toml"), {"lr = 0.0008", "seq-len = 32", "batch-size = 8"});
  box.ok("train --config scratch/config.toml");
  CHECK((box.read("runs/base-1/model.safetensors") == box.read("scratch/model.safetensors")));
}

TEST_CASE("language: the default length is one that the context ranks can split") {
  const LanguageSandbox box(3);
  json config = json::parse(box.read("base/config.json"));
  config["max_position_embeddings"] = 150;
  write_file(box / "base/config.json", config.dump());
  write_file(box / "story.txt", std::string(300, '7'));
  const std::string flags = " --device cpu --steps 1 --holdout 0 --data story.txt --cp 4";
  box.fine_tune("long", flags + " --batch-size 1");
  require_lines(box.read("long/config.toml"), {"seq-len = 148"});
  box.fine_tune("halved", flags);
  require_lines(box.read("halved/config.toml"), {"seq-len = 36", "batch-size = 8"});
}

TEST_CASE("language: fewer samples than ranks give the losses of one rank") {
  const std::string lora = GENERATE("", " --lora-rank 8");
  const LanguageSandbox box(3);
  const std::string flags = " --device cpu --precision fp64 --lr 0.01 --schedule constant --warmup 0" + lora;
  const std::vector<double> expected = column(box.fine_tune("one", flags + " --epochs 4"), "loss");
  REQUIRE(expected.size() == 4);
  const std::string layout = lora.empty() ? "--dp 4 --pp 2 --mode graph" : "--ranks 4 --zero 3";
  const Result result = box.run("train --model base --data chats.jsonl --out run " + layout + flags);
  REQUIRE(result.status == 0);
  CHECK(contains(result.err, "of a batch's 4 sequences"));
  REQUIRE(box.run("train --out run --resume --epochs 4 --ranks 1 --pp 1").status == 0);
  require_close(from_vector(column(box.metrics("run"), "loss")), from_vector(expected), {.rtol = 0, .atol = 1e-8});
  CHECK(contains(box.run("eval --weights run").err, "held no data out"));
}

TEST_CASE("language: --init brings its tokenizer, and an adapter's refusal names the flags that work") {
  const LanguageSandbox box(20);
  fs::copy(source_dir() / "tests/fixtures/language/llama", box / "bare");
  const std::string train = "train --model bare --data chats.jsonl --device cpu --steps 1 ";
  const std::string lora = "--lora-rank 2 --lora-alpha 16 --rslora --lora-targets k_proj o_proj";
  box.ok(train + lora + " --tokenizer base --out first");
  CHECK(contains(box.run(train + "--init first").err, "add " + lora + ","));
  box.ok(train + lora + " --init first --lr 0 --out second");
  CHECK(std::abs(box.summary("second")["test_loss"].get<double>() - box.summary("first")["test_loss"].get<double>()) <
        1e-6);

  // A token file is known by its header, and needs no tokenizer under any name.
  data::save_tokens(std::vector<int64_t>(300, 7), box / "ids.tokens", 512);
  box.ok(train + "--data ids.tokens --out third");
}

TEST_CASE("language: the bundled model takes its end token from the tokenizer", "[.slow]") {
  const LanguageSandbox box;
  write_file(box / "story.txt", "The lamp was lit.");
  box.ok(
      "train --model llama --tokenizer base --data story.txt --recipe plain --momentum 0 --seq-len 2 --batch-size 1 "
      "--steps 1 --device cpu --checkpoint-every 0 --save-precision bf16 --out run");
  CHECK(json::parse(box.read("run/config.json"))["eos_token_id"] == 2);
}

TEST_CASE("language: plan quotes a folder for the shell") {
  const Sandbox box;
  copy_language_model(box, "Bob's&$model");
  const json row = json::parse(box.ok(
      "plan --model Bob's&$model --ranks 1 --memory 1 --layouts 1 --lora-rank 2 --lora-targets q_proj k_proj --json"));
  CHECK(contains(row["flags"].get<std::string>(), R"(--model 'Bob'\''s&$model' --ranks 1 )"));
  CHECK(contains(row["flags"].get<std::string>(), " --lora-rank 2 --lora-targets q_proj k_proj "));
}

TEST_CASE("language: bad input gets status 2, names its file and place, and changes nothing") {
  const LanguageSandbox box;
  const auto variant = [&](const std::string& name, const json& changes) {
    copy_language_model(box, name);
    json config = json::parse(box.read("base/config.json"));
    config.update(changes);
    write_file(box / name / "config.json", config.dump());
  };
  variant("mamba", {{"model_type", "mamba"}});
  variant("wider", {{"intermediate_size", 48}});
  variant("pickled", json::object());
  fs::rename(box / "pickled/model.safetensors", box / "pickled/pytorch_model.bin");
  variant("bare", json::object());
  fs::remove(box / "bare/model.safetensors");
  copy_language_model(box, "narrow", "gpt2");

  nn::CausalLM model(nn::CausalLMConfig::from_file(box / "base"));
  dist::save_pretrained(model, box / "shards", {}, {.max_shard_size = 100'000});
  fs::remove(box / "shards/model-00002-of-00002.safetensors");

  // The same tokens under other ids.
  fs::copy(source_dir() / "tests/fixtures/language/tokenizer", box / "shuffled");
  json tokenizer = json::parse(box.read("base/tokenizer.json"));
  for (json& id : tokenizer["model"]["vocab"]) {
    if (id >= 300 && id < 400) id = 699 - id.get<int>();
  }
  write_file(box / "shuffled/tokenizer.json", tokenizer.dump());

  std::vector<int64_t> ids(2000, 7);
  data::save_tokens(ids, box / "whole.bin", 512);
  write_file(box / "cut.bin", box.read("whole.bin").substr(0, 3001));
  ids[1234] = 600;
  data::save_tokens(ids, box / "beyond.bin", 1000);
  write_file(box / "bad.jsonl", chat_lines(2) + "{\"text\": \"open\n");
  write_file(box / "run.toml", "lr = 0.1\nflip = true\n");
  const auto base_files = box.files_in("base");

  const std::string train = "train --model base --data chats.jsonl --out run ";
  const std::vector<std::pair<std::string, std::vector<std::string>>> cases = {
      {train + "--tokenizer shuffled", {"shuffled/tokenizer.json", "id 300"}},
      {train + "--model narrow", {"narrow/tokenizer.json", "vocab_size in narrow/config.json is 61"}},
      {train + "--data beyond.bin", {"beyond.bin", "600", "1234"}},
      {train + "--data whole.bin --model shards", {"shards/model.safetensors.index.json", "model-00002-of-00002"}},
      {train + "--model mamba", {"mamba/config.json", "model_type"}},
      {train + "--data cut.bin", {"cut.bin", "3001"}},
      {train + "--data chats.jsonl bad.jsonl", {"bad.jsonl", "line 3"}},
      {"eval --weights base --data bad.jsonl", {"bad.jsonl", "line 3"}},
      {"eval --weights shards --data whole.bin", {"model-00002-of-00002"}},
      {"plan --model mamba --ranks 2 --memory 1", {"mamba/config.json", "model_type"}},
      {train + "--model wider", {"wider/model.safetensors", "down_proj"}},
      {train + "--model pickled", {"pytorch_model.bin"}},
      {train + "--model bare --lora-rank 2", {"bare has no weights for LoRA"}},
      {train + "--model shuffled", {"shuffled has no config.json"}},
      {train + "--model llama", {"has no tokenizer.json", "--tokenizer"}},
      {train + "--model narrow --data whole.bin --seq-len 65", {"65 is more than the 64 positions"}},
      {train + "--lora-rank 2 --lora-targets query", {"query"}},
      {train + "--lora-rank 2 --init missing", {"--init: missing does not exist"}},
      {train + "--data missing.txt", {"missing.txt does not exist"}},
      {train + "--batch-size 64", {"64 is more than the", "training sequences"}},
      {train + "--tp 3", {"3"}},
      {train + "--cp 3 --seq-len 48", {"3 context ranks cannot split 4 heads", "use 1, 2 or 4"}},
      {train + "--cp 4 --seq-len 50", {"--cp 4 cannot split --seq-len 50", "use --seq-len 48"}},
      {"train --model vit --data shapes --cp 2 --out run", {"--cp 2", "image models"}},
      {"train --model base --out run", {"--data is required"}},
      {"eval --weights base", {"does not record its data"}},
      {train + "--recipe deit", {"deit does not apply"}},
      {train + "--mixup 0.2", {"--mixup is only for image models"}},
      {train + "--config run.toml", {"run.toml:2: flip is only for image models"}},
      {"eval --weights base --tta flip", {"--tta is only for image models"}},
      {"train --model mlp --seq-len 8 --out run", {"--seq-len is only for language models"}},
      {"train --model mlp --data shapes cifar10 --out run", {"found 2 values"}},
      {"plan --model vit --lora-rank 2 --ranks 2 --memory 1", {"--lora-rank is only for language models"}},
      {"bench mlp:1 --seq-len 8", {"--seq-len is only for language models"}},
      {"predict photo.jpg --weights base", {"takes only image models"}},
      {train + "--out base", {"base is the folder of --model"}},
      {train + "--out base/new/.. --resume", {"is the folder of --model"}},
      {train + "--model bare --out bare/", {"is the folder of --model"}},
      {train + "--model bare --tokenizer shuffled --out shuffled", {"is the folder of --tokenizer"}},
      {train + "--out bare", {"bare holds a model's config.json"}},
      {"export base --out base", {"already exists"}},
      {"export bare --out base/model.safetensors", {"would change the model in its folder"}},
      {"export base --out run.onnx", {"cannot be written as .onnx"}},
      {"export shards --out run", {"model-00002-of-00002"}},
  };
  for (const auto& [arguments, parts] : cases) {
    const Result result = box.run(arguments);
    INFO(arguments << "\n" << result.err);
    CHECK(result.status == 2);
    for (const std::string& part : parts) CHECK(contains(result.err, part));
    CHECK(result.out.empty());
    REQUIRE_FALSE(fs::exists(box / "run"));
  }
  CHECK(box.files_in("base") == base_files);
}

TEST_CASE("language: plan sizes Llama 3.1 8B and 70B from config.json alone") {
  const Sandbox box;
  const auto write_config = [&](const std::string& name, int width, int hidden, int layers, int heads) {
    fs::create_directory(box / name);
    const json config = {{"model_type", "llama"},       {"vocab_size", 128256},
                         {"hidden_size", width},        {"intermediate_size", hidden},
                         {"num_hidden_layers", layers}, {"num_attention_heads", heads},
                         {"num_key_value_heads", 8},    {"max_position_embeddings", 131072}};
    write_file(box / name / "config.json", config.dump());
  };
  write_config("8b", 4096, 14336, 32, 32);
  write_config("70b", 8192, 28672, 80, 64);
  const auto peak_of = [&](const std::string& flags) {
    return json::parse(box.ok("plan --layouts 1 --json " + flags))["estimated_peak_bytes"].get<double>();
  };

  // On one rank with hardly any activations, AdamW holds 16 bytes for each parameter, and frozen bf16 weights take 2.
  constexpr double parameters = 8.03e9;
  const std::string alone = "--model 8b --ranks 1 --memory 200 --batch-size 1 --seq-len 16";
  CHECK(std::abs((peak_of(alone + " --precision fp32") / (16 * parameters)) - 1) < 0.05);
  CHECK(std::abs((peak_of(alone + " --lora-rank 8") / (2 * parameters)) - 1) < 0.05);

  const double large = peak_of("--model 70b --ranks 512 --memory 80 --seq-len 4096");
  CHECK(large <= 80e9);
  CHECK(large > 16 * 70.55e9 / 512);
  const Result small = box.run("plan --model 8b --ranks 1 --memory 80");
  CHECK(small.status == 2);
  CHECK(contains(small.err, "no layout of 1 ranks fits"));
}

TEST_CASE("language: bench times a model's folder in tokens", "[device]") {
  const LanguageSandbox box;
  const json row = json::parse(box.ok("bench base:2 --seq-len 16 --mode eager --json" + Sandbox::on_device()));
  CHECK(row["batch"] == 2);
  CHECK(std::abs((row["tokens_per_s"].get<double>() * row["step_ms"].get<double>() / 32e3) - 1) < 0.01);
}

TEST_CASE("language: fine-tuning on GPUs matches the CPU", "[cuda]") {
  const LanguageSandbox box(20);
  const std::string flags = " --steps 3 --batch-size 2 --lr 0.01 --optimizer sgd --precision fp32 --share-gpus";
  require_same(box.fine_tune("gpu", flags + " --device cuda"), box.fine_tune("cpu", flags + " --device cpu"), 1e-3);

  // bf16 is the default here, and with it the frozen weights have 16 bits.
  const std::string lora = " --steps 3 --batch-size 2 --lora-rank 4 --share-gpus";
  require_same(box.fine_tune("gpu-lora", lora + " --device cuda --ranks 2 --zero 3"),
               box.fine_tune("cpu-lora", lora + " --device cpu"), 0.1);
}

}  // namespace cli_language_test
