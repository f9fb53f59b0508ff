// Model folders in transformers' layout. The stored ones were written by transformers, so their files are the
// reference.

#include "distributed/pretrained.h"

#include <fstream>
#include <random>
#include <set>

#include "autograd/ops.h"
#include "core/memory.h"
#include "distributed/adapter.h"
#include "distributed/parallel.h"
#include "nn/lora.h"
#include "tests/distributed/ranks.h"
#include "tests/nn/saved_weights.h"

namespace pretrained_test {

using namespace tessera;
using namespace tessera::test;
using nn::CausalLM;
using nn::CausalLMConfig;
namespace fs = std::filesystem;

namespace {

constexpr const char* index_name = "model.safetensors.index.json";

fs::path stored(const std::string& name) { return source_dir() / "tests/fixtures/language" / name; }
CausalLMConfig config_of(const std::string& name) { return CausalLMConfig::from_file(stored(name)); }

std::set<std::string> files_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.insert(entry.path().filename().string());
  return names;
}

void expect_same(const StateDict& actual, const StateDict& expected) {
  expect(actual.size() == expected.size(), "the number of tensors");
  for (const auto& [name, tensor] : expected) {
    expect(actual.contains(name) && equal(actual.at(name).cpu(), tensor.cpu().to(actual.at(name).dtype())), name);
  }
}

StateDict copy_of(StateDict state) {
  for (auto& entry : state) entry.second = entry.second.cpu().clone();
  return state;
}

/// What a model's state should be, worked out from transformers' file by hand.
StateDict expected_state(const std::string& name) {
  StateDict state = load_safetensors(stored(name));
  for (auto& [key, tensor] : state) {
    if (key.starts_with("transformer.h.") && tensor.dim() == 2) tensor = tensor.t();
  }
  if (name == "gpt2") state["lm_head.weight"] = state.at("transformer.wte.weight");
  if (name == "llama") state["lm_head.weight"] = state.at("model.embed_tokens.weight");
  return state;
}

/// The bytes that this thread has read from files, where the system says.
std::optional<int64_t> bytes_read() {
  std::string label;
  int64_t bytes = 0;
  if (std::ifstream("/proc/thread-self/io") >> label >> bytes && label == "rchar:") return bytes;
  return {};
}

int64_t peak_during(const std::function<void()>& action) {
  const int64_t before = memory_stats(Device::cpu()).allocated_bytes;
  reset_peak_memory_stats(Device::cpu());
  action();
  return memory_stats(Device::cpu()).peak_allocated_bytes - before;
}

}  // namespace

TEST_CASE("pretrained: every layout loads transformers' files, and saves the same tensors", "[ranks]") {
  const TempDir temp;
  on_ranks(4, [&](const dist::ProcessGroup& group) {
    const fs::path out = shared_path(group, temp.path()) / "new/model";
    const std::vector<std::pair<dist::MeshOptions, int>> layouts = {
        {{}, 1}, {{}, 3}, {{.tensor = 4}, 0}, {{.data = 2, .tensor = 2}, 3}, {{.tensor = 2, .pipeline = 2}, 0}};
    for (const char* name : {"llama", "qwen2", "gpt2"}) {
      int64_t max_shard_size = 1'000'000;
      fs::path source = stored(name);
      for (const auto& [shape, zero_stage] : layouts) {
        CausalLM model(CausalLMConfig::from_file(source));
        const dist::Parallel parallel =
            dist::parallelize(model, dist::Mesh(group, shape), {.zero_stage = zero_stage, .whole_tensor_size = 0});
        dist::load_pretrained(model, source, group);
        expect_same(model.state_dict(), expected_state(name));

        dist::save_pretrained(model, out, group, {.max_shard_size = max_shard_size});
        expect_same(load_safetensors(out), load_safetensors(stored(name)));
        RANK_REQUIRE(fs::exists(out / index_name) == (max_shard_size == 20'000));
        group.barrier();
        source = out;
        max_shard_size = max_shard_size == 20'000 ? 1'000'000 : 20'000;
      }
    }
  });
}

TEST_CASE("pretrained: a rank reads its share, and holds one tensor at a time") {
  const TempDir temp;
  const CausalLMConfig config{.model_type = GENERATE(nn::ModelType::llama, nn::ModelType::gpt2),
                              .vocab_size = 256,
                              .hidden_size = 128,
                              .intermediate_size = 256,
                              .num_hidden_layers = 4,
                              .num_attention_heads = 4,
                              .max_position_embeddings = 8};
  dist::save_pretrained(CausalLM(config), temp.path() / "in", {}, {.max_shard_size = 1'000'000});
  int64_t total = 0;
  int64_t largest = 0;
  for (const auto& entry : load_safetensors(temp.path() / "in")) {
    total += 4 * entry.second.numel();
    largest = std::max(largest, 4 * entry.second.numel());
  }
  REQUIRE(total > 10 * largest);

  const auto load_and_save = [&](dist::World& world) {
    CausalLM model(config);
    const dist::Parallel parallel = dist::parallelize(model, dist::Mesh(world, {.data = 2, .tensor = 2, .pipeline = 2}),
                                                      {.zero_stage = 3, .whole_tensor_size = 0});
    const dist::ProcessGroup& all = parallel.mesh().all();
    const std::optional<int64_t> before = bytes_read();
    const int64_t held = peak_during([&] { dist::load_pretrained(model, temp.path() / "in", all); });
    const int64_t read = bytes_read().value_or(0) - before.value_or(0);
    expect(held <= largest, "loading held " + std::to_string(held) + " bytes");
    expect(read < total / 6, "loading read " + std::to_string(read) + " of " + std::to_string(total) + " bytes");
    const int64_t saving = peak_during([&] { dist::save_pretrained(model, temp.path() / "out", all); });
    expect(saving <= 3 * largest, "saving held " + std::to_string(saving) + " bytes");
  };
  dist::run(8, load_and_save, {.device = DeviceType::cpu});
  expect_same(load_safetensors(temp.path() / "out"), load_safetensors(temp.path() / "in"));
  if (!bytes_read()) SKIP("the system does not count a thread's reads, so only the memory was checked");
}

TEST_CASE("pretrained: files load in any float type, with other prefixes, heads and old buffers", "[device]") {
  const TempDir temp;
  const auto require_loads = [&](const std::string& name, const StateDict& files, DType dtype = DType::f32) {
    fs::remove_all(temp.path() / "model");
    save_shards(files, temp.path() / "model", 3);
    CausalLM model(config_of(name));
    model.to(device());
    REQUIRE_NOTHROW(dist::check_pretrained(model.config(), temp.path() / "model"));
    dist::load_pretrained(model, temp.path() / "model");
    StateDict expected = expected_state(name);
    for (auto& entry : expected) entry.second = entry.second.to(dtype);
    REQUIRE_NOTHROW(expect_same(model.state_dict(), expected));
  };
  const StateDict gpt2 = load_safetensors(stored("gpt2"));
  for (const DType dtype : {DType::bf16, DType::f16, DType::f64}) {
    StateDict cast = gpt2;
    for (auto& entry : cast) entry.second = entry.second.to(dtype);
    require_loads("gpt2", cast, dtype);
  }
  StateDict published = renamed(gpt2, "transformer.", "");
  published["h.0.attn.bias"] = ones({1, 1, 4, 4}).to(DType::u8);
  published["h.1.attn.masked_bias"] = full({}, -1e4);
  require_loads("gpt2", published);
  require_loads("gpt2", renamed(gpt2, "", "_orig_mod."));

  StateDict llama = load_safetensors(stored("llama"));
  require_loads("llama", renamed(llama, "model.", ""));
  require_loads("llama", renamed(llama, "model.embed_tokens", "lm_head"));
  llama["lm_head.weight"] = llama.at("model.embed_tokens.weight");
  llama["model.layers.0.self_attn.rotary_emb.inv_freq"] = ones({4});
  require_loads("llama", llama);
}

TEST_CASE("pretrained: files that do not fit name the file and the key, and change no weight", "[ranks]") {
  const TempDir temp;
  on_ranks(2, [&](const dist::ProcessGroup& group) {
    const fs::path folder = shared_path(group, temp.path()) / "model";
    CausalLM model(config_of("gpt2"));
    const dist::Parallel parallel = dist::parallelize(model, dist::Mesh(group, {.tensor = 2}));
    const StateDict before = copy_of(model.state_dict());
    const StateDict good = load_safetensors(stored("gpt2"));
    const auto expect_refusal = [&](
                                    const StateDict& files, const std::vector<std::string>& parts,
                                    const std::function<void()>& damage = [] {}) {
      group.barrier();
      if (group.rank() == 0) {
        fs::remove_all(folder);
        save_shards(files, folder, 2);
        damage();
      }
      group.barrier();
      expect_error([&] { dist::load_pretrained(model, folder, group); }, parts);
      expect_same(model.state_dict(), before);
    };
    const auto with = [&](const std::string& name, const Tensor& tensor) {
      StateDict files = good;
      files[name] = tensor;
      return files;
    };
    const std::string key = "transformer.h.0.attn.c_attn.weight";  // The second name, so in the second shard.
    expect_refusal(with(key, good.at(key).t()), {shard_name(2, 2), key, "[48, 16]", "needs [16, 48]"});
    expect_refusal(with(key, good.at(key).to(DType::u8)), {shard_name(2, 2), key, "U8", "quantised"});
    expect_refusal(good, {index_name, shard_name(2, 2), key}, [&] { fs::remove(folder / shard_name(2, 2)); });
    expect_refusal(good, {shard_name(2, 2)}, [&] { fs::resize_file(folder / shard_name(2, 2), 5000); });
    expect_refusal(good, {index_name, "tensor \"w", "../other.safetensors"},
                   [&] { write_file(folder / index_name, R"({"weight_map": {"w": "../other.safetensors"}})"); });
    expect_refusal(good, {index_name, "more than 32 deep"},
                   [&] { write_file(folder / index_name, std::string(1'000'000, '[')); });
    expect_refusal(without(good, "transformer.ln_f"), {index_name, "missing: transformer.ln_f.weight", "config.json"});
    expect_refusal(with("score.weight", ones({2, 16})), {index_name, "unexpected: score.weight"});
    expect_refusal(with("wpe.weight", good.at("transformer.wpe.weight")), {"wpe.weight", "are both"});
    // Only the second rank holds the row that differs.
    const Tensor head = good.at("transformer.wte.weight").clone();
    head[60].add_(1);
    expect_refusal(with("lm_head.weight", head), {"tied in the model", "lm_head.weight"});
  });
}

TEST_CASE("pretrained: stacked experts are refused with the way to convert them") {
  const TempDir temp;
  const std::string key = "model.layers.0.mlp.experts.gate_up_proj";
  save_safetensors({{key, zeros({8, 16, 16})}}, temp.path() / "model.safetensors");
  REQUIRE_INPUT_ERROR(dist::check_pretrained(config_of("mixtral"), temp.path()), key, "save_original_format=True");
}

TEST_CASE("pretrained: checking a folder allocates nothing and draws nothing") {
  CausalLMConfig config = config_of("llama");
  const uint64_t draws = default_generator().offset();
  REQUIRE(peak_during([&] { dist::check_pretrained(config, stored("llama")); }) == 0);
  REQUIRE(default_generator().offset() == draws);
  config.vocab_size = 500;
  REQUIRE_INPUT_ERROR(dist::check_pretrained(config, stored("llama")), "model.safetensors", "embed_tokens",
                      "[500, 32]");
}

TEST_CASE("pretrained: saving writes the config, the dtype and shards within the limit") {
  const TempDir temp;
  const fs::path in = temp.path() / "in";
  const fs::path out = temp.path() / "out";
  fs::copy(stored("llama"), in);
  write_file(in / "generation_config.json", R"({"eos_token_id": [2, 5]})");
  CausalLM model(CausalLMConfig::from_file(in));
  dist::load_pretrained(model, in);
  dist::save_pretrained(model, out, {}, {.dtype = DType::bf16, .metadata = {{"step", "7"}}, .max_shard_size = 20'000});

  REQUIRE(read_file(out / "generation_config.json") == R"({"eos_token_id": [2, 5]})");
  REQUIRE(read_file(out / "config.json").find(R"("dtype": "bfloat16")") != std::string::npos);
  // The embedding is 512 x 32, and so over the limit. The four layers and the last norm have 21,792 parameters.
  REQUIRE(files_in(out) == std::set<std::string>{"config.json", "generation_config.json", index_name, shard_name(1, 4),
                                                 shard_name(2, 4), shard_name(3, 4), shard_name(4, 4)});
  REQUIRE(read_file(out / index_name).find(R"("total_size": 76352)") != std::string::npos);
  REQUIRE(load_safetensors(out / shard_name(1, 4)).size() == 1);
  for (size_t shard = 2; shard <= 4; ++shard) {
    int64_t bytes = 0;
    for (const auto& entry : load_safetensors(out / shard_name(shard, 4))) bytes += 2 * entry.second.numel();
    REQUIRE(bytes <= 20'000);
    REQUIRE(load_safetensors_metadata(out / shard_name(shard, 4)) == Metadata{{"format", "pt"}, {"step", "7"}});
  }
  REQUIRE(load_safetensors(out).at("model.norm.weight").dtype() == DType::bf16);
}

TEST_CASE("pretrained: any sequence of saves leaves one model, and a failed save changes nothing") {
  const TempDir temp;
  const fs::path& folder = temp.path();
  write_file(folder / "notes.txt", "mine");
  fs::create_directory(folder / ".tessera-save");  // As a killed save leaves them.
  write_file(folder / "model.new1-00001-of-00002.safetensors", "stale");
  std::mt19937 random(1);
  for (int save = 0; save < 12; ++save) {
    const int64_t max_shard_size = std::array{1'000'000, 20'000, 20'000, 9'000}[random() % 4];
    CAPTURE(save, max_shard_size);
    CausalLM model(config_of("qwen2"));
    dist::save_pretrained(model, folder, {}, {.max_shard_size = max_shard_size});
    const StateDict saved = copy_of(model.state_dict());
    REQUIRE_NOTHROW(expect_same(load_safetensors(folder), saved));

    const std::set<std::string> files = files_in(folder);
    const bool is_sharded = max_shard_size < 1'000'000;
    std::set<std::string> expected{"notes.txt", "config.json", is_sharded ? index_name : "model.safetensors"};
    for (size_t shard = 1; is_sharded && shard <= files.size() - 3; ++shard) {
      expected.insert(shard_name(shard, files.size() - 3));
    }
    REQUIRE(files == expected);

    // The head is the last tensor, so every earlier shard has been written when it overflows.
    const std::string config = read_file(folder / "config.json");
    model.get_parameter("lm_head.weight").detach().fill_(1e6);
    REQUIRE_ERROR(dist::save_pretrained(model, folder, {}, {.dtype = DType::f16, .max_shard_size = max_shard_size / 2}),
                  "lm_head.weight", "f16");
    REQUIRE(files_in(folder) == files);
    REQUIRE(read_file(folder / "config.json") == config);
    REQUIRE_NOTHROW(expect_same(load_safetensors(folder), saved));
  }
}

TEST_CASE("pretrained: saving replaces links and not their targets, and refuses what it cannot store") {
  const TempDir temp;
  const fs::path folder = temp.path() / "snapshot";
  fs::create_directory(folder);
  write_file(temp.path() / "blob", "shared");
  for (const char* name : {"model.safetensors", "config.json"}) fs::create_symlink("../blob", folder / name);
  CausalLM model(config_of("llama"));
  dist::save_pretrained(model, folder);
  REQUIRE(read_file(temp.path() / "blob") == "shared");
  REQUIRE(CausalLMConfig::from_file(folder).tie_word_embeddings);

  REQUIRE_INPUT_ERROR(dist::save_pretrained(model, temp.path() / "blob"), "blob", "choose another folder");
  REQUIRE_INPUT_ERROR(dist::save_pretrained(model, folder, {}, {.max_shard_size = 0}), "max_shard_size is 0");
  REQUIRE_INPUT_ERROR(dist::save_pretrained(model, folder, {}, {.dtype = DType::i32}), "i32", "floating");
  write_file(folder / "adapter_config.json", "{}");
  REQUIRE_INPUT_ERROR(dist::save_pretrained(model, folder), "snapshot", "LoRA adapter");

  nn::add_lora(model);
  dist::load_pretrained(model, stored("llama"));
  REQUIRE_INPUT_ERROR(dist::save_pretrained(model, temp.path() / "merged"), "merge_lora");
  nn::merge_lora(model);
  dist::save_pretrained(model, temp.path() / "merged");
  REQUIRE_NOTHROW(expect_same(load_safetensors(temp.path() / "merged"), load_safetensors(stored("llama"))));
}

TEST_CASE("pretrained: saving an adapter changes neither its base's folder nor the target of a link") {
  const TempDir temp;
  const fs::path base = temp.path() / "base";
  CausalLM model(config_of("llama"));
  dist::save_pretrained(model, base, {}, {.max_shard_size = GENERATE(20'000, 1'000'000)});
  const std::set<std::string> files = files_in(base);
  nn::add_lora(model, {.r = 3});
  REQUIRE_INPUT_ERROR(dist::save_adapter(model, base), "base", "whole model");
  REQUIRE(files_in(base) == files);

  const fs::path snapshot = temp.path() / "snapshot";
  const std::set<std::string> names{"adapter_config.json", "adapter_model.safetensors"};
  fs::create_directory(snapshot);
  write_file(temp.path() / "blob", "shared");
  for (const std::string& name : names) fs::create_symlink("../blob", snapshot / name);
  dist::save_adapter(model, snapshot);
  REQUIRE(read_file(temp.path() / "blob") == "shared");
  REQUIRE(files_in(snapshot) == names);
  REQUIRE(nn::read_lora_options(snapshot).r == 3);
}

TEST_CASE("pretrained: a checkpoint exports as a folder", "[ranks]") {
  const TempDir temp;
  on_ranks(2, [&](const dist::ProcessGroup& group) {
    const fs::path run = shared_path(group, temp.path());
    CausalLM model(config_of("gpt2"));
    const dist::Parallel parallel = dist::parallelize(model, dist::Mesh(group, {.tensor = 2}));
    dist::load_pretrained(model, stored("gpt2"), group);
    dist::Checkpointer checkpoints(run / "checkpoints", group);
    checkpoints.add("model", model).save(3, {.metadata = {{"note", "kept"}}});
    checkpoints.wait();
    if (group.rank() != 0) return;
    RANK_REQUIRE(dist::export_pretrained(run / "checkpoints", model.config(), run / "out").step == 3);
    expect_same(load_safetensors(run / "out"), load_safetensors(stored("gpt2")));
    RANK_REQUIRE(load_safetensors_metadata(run / "out").at("note") == "kept");
    RANK_REQUIRE_ERROR(dist::export_pretrained(run / "checkpoints", config_of("llama"), run / "out"), "does not fit");
  });
}

TEST_CASE("pretrained: a damaged index either loads the right weights or is refused") {
  const TempDir temp;
  const StateDict weights = load_safetensors(stored("qwen2"));
  save_shards(weights, temp.path(), 3);
  const std::string index = read_file(temp.path() / index_name);
  CausalLM model(config_of("qwen2"));
  std::mt19937 random(2);
  int refused = 0;
  for (int trial = 0; trial < 200; ++trial) {
    std::string damaged = index;
    const std::array<std::string, 8> words{"", "\"", "/", "../", "1", "2", "[", " "};
    damaged.replace(random() % damaged.size(), random() % 3, words.at(random() % words.size()));
    write_file(temp.path() / index_name, damaged);
    try {
      dist::load_pretrained(model, temp.path());
    } catch (const InputError&) {
      ++refused;
      continue;
    }
    REQUIRE_NOTHROW(expect_same(model.state_dict(), weights));
  }
  REQUIRE(refused > 100);
  REQUIRE(refused < 200);
}

}  // namespace pretrained_test
