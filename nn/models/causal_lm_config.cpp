// Reads, checks and writes transformers' config.json.

#include "nn/models/causal_lm_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/errors/fail.h"
#include "nn/models/config_keys.h"

namespace tessera::nn {

using namespace detail;

namespace {

using Json = nlohmann::json;

struct Family {
  ModelType type;
  const char* name;
  const char* architecture;
  const char* headless_architecture;
};

constexpr std::array families{Family{ModelType::llama, "llama", "LlamaForCausalLM", "LlamaModel"},
                              Family{ModelType::qwen2, "qwen2", "Qwen2ForCausalLM", "Qwen2Model"},
                              Family{ModelType::qwen3, "qwen3", "Qwen3ForCausalLM", "Qwen3Model"},
                              Family{ModelType::gpt2, "gpt2", "GPT2LMHeadModel", "GPT2Model"},
                              Family{ModelType::mixtral, "mixtral", "MixtralForCausalLM", "MixtralModel"},
                              Family{ModelType::qwen3_moe, "qwen3_moe", "Qwen3MoeForCausalLM", "Qwen3MoeModel"}};
constexpr std::array<std::string_view, 4> rope_names{"default", "linear", "llama3", "yarn"};

const Family& family_of(ModelType type) { return families.at(static_cast<size_t>(type)); }

bool may_have_experts(ModelType type) { return type == ModelType::mixtral || type == ModelType::qwen3_moe; }
bool may_have_attention_bias(ModelType type) {
  return type == ModelType::llama || type == ModelType::qwen3 || type == ModelType::qwen3_moe;
}
/// transformers takes either name for both types.
constexpr std::array expert_count_keys{"num_local_experts", "num_experts"};
const char* expert_count_key(ModelType type) { return expert_count_keys.at(type == ModelType::mixtral ? 0 : 1); }

/// A size, with its key for Llama and Qwen and its key for GPT-2.
struct SizeKey {
  int64_t CausalLMConfig::* field;
  const char* name;
  const char* gpt2_name;
  int64_t most;

  const char* in(const CausalLMConfig& config) const { return config.model_type == ModelType::gpt2 ? gpt2_name : name; }
};

constexpr int64_t most_heads = 1 << 12;
constexpr int64_t most_positions = int64_t{1} << 31;
constexpr std::array size_keys{
    SizeKey{&CausalLMConfig::vocab_size, "vocab_size", "vocab_size", 1 << 24},
    SizeKey{&CausalLMConfig::hidden_size, "hidden_size", "n_embd", 1 << 17},
    SizeKey{&CausalLMConfig::intermediate_size, "intermediate_size", "n_inner", 1 << 20},
    SizeKey{&CausalLMConfig::num_hidden_layers, "num_hidden_layers", "n_layer", 1 << 10},
    SizeKey{&CausalLMConfig::num_attention_heads, "num_attention_heads", "n_head", most_heads},
    SizeKey{&CausalLMConfig::max_position_embeddings, "max_position_embeddings", "n_positions", most_positions}};

const Family& read_family(const ConfigKeys& keys) {
  std::string name;
  keys.read_required("model_type", name);
  const auto* family = std::find_if(families.begin(), families.end(), [&](auto& each) { return name == each.name; });
  if (family == families.end()) {
    keys.refuse("model_type", "the known architectures are llama, qwen2, qwen3, gpt2, mixtral and qwen3_moe");
  }
  for (const std::string& given : keys.get("architectures", std::vector<std::string>())) {
    const bool is_first_llama = family->type == ModelType::llama && given == "LLaMAForCausalLM";
    if (given == family->architecture || given == family->headless_architecture || is_first_llama) continue;
    keys.refuse("architectures", text("for this model_type only {} is implemented", family->architecture));
  }
  return *family;
}

/// What transformers assumes for the keys that are left out.
CausalLMConfig defaults_of(ModelType type) {
  if (type == ModelType::llama) return {.bos_token_id = 1, .eos_token_ids = {2}};
  if (type == ModelType::gpt2) {
    return {.model_type = type,
            .vocab_size = 50257,
            .hidden_size = 768,
            .num_hidden_layers = 12,
            .num_attention_heads = 12,
            .max_position_embeddings = 1024,
            .norm_eps = 1e-5,
            .tie_word_embeddings = true,
            .attention_dropout = 0.1,
            .embedding_dropout = 0.1,
            .residual_dropout = 0.1,
            .bos_token_id = 50256,
            .eos_token_ids = {50256}};
  }
  if (type == ModelType::mixtral) {
    return {.model_type = type,
            .intermediate_size = 14336,
            .num_key_value_heads = 8,
            .max_position_embeddings = 131072,
            .norm_eps = 1e-5,
            .rope_theta = 1e6,
            .bos_token_id = 1,
            .eos_token_ids = {2},
            .num_experts = 8};
  }
  if (type == ModelType::qwen3_moe) {
    return {.model_type = type,
            .vocab_size = 151936,
            .hidden_size = 2048,
            .intermediate_size = 6144,
            .num_hidden_layers = 24,
            .num_key_value_heads = 4,
            .max_position_embeddings = 32768,
            .num_experts = 128,
            .num_experts_per_tok = 8,
            .moe_intermediate_size = 768};
  }
  return {.model_type = type,
          .vocab_size = 151936,
          .intermediate_size = 22016,
          .num_key_value_heads = 32,
          .head_dim = type == ModelType::qwen3 ? std::optional<int64_t>(128) : std::nullopt,
          .max_position_embeddings = 32768};
}

void read_yarn(const ConfigKeys& rope, RopeScaling& scaling) {
  rope.read("beta_fast", scaling.beta_fast);
  rope.read("beta_slow", scaling.beta_slow);
  rope.read("truncate", scaling.truncate);
  rope.read("attention_factor", scaling.attention_factor);
  const double own = rope.get("mscale", 0.0);
  const double all = rope.get("mscale_all_dim", 0.0);
  if (scaling.attention_factor || own == 0 || all == 0) return;
  const double growth = 0.1 * std::log(std::max(scaling.factor, 1.0));
  scaling.attention_factor = (own * growth + 1) / (all * growth + 1);
}

/// transformers 4 writes `rope_theta` and `rope_scaling`, and transformers 5 writes both into `rope_parameters`.
void read_rope(const ConfigKeys& keys, CausalLMConfig& config) {
  keys.read("rope_theta", config.rope_theta);
  keys.require_one_of("partial_rotary_factor", {1});
  keys.require_one_of("rope_interleaved", {false});
  const Json* old = keys.find("rope_scaling");
  const char* spelling = old != nullptr && !old->empty() ? "rope_scaling" : "rope_parameters";
  if (keys.find(spelling) == nullptr) return;

  const ConfigKeys rope = keys.inner(spelling);
  rope.read("rope_theta", config.rope_theta);
  rope.require_one_of("partial_rotary_factor", {1});
  for (const char* key : {"full_attention", "sliding_attention", "mrope_section"}) rope.require_one_of(key, {});
  const char* type_key = rope.find("rope_type") != nullptr ? "rope_type" : "type";
  const auto* name = std::ranges::find(rope_names, rope.get<std::string>(type_key, "default"));
  if (name == rope_names.end()) rope.refuse(type_key, "only default, linear, llama3 and yarn are implemented");
  RopeScaling& scaling = config.rope_scaling;
  scaling.type = static_cast<RopeType>(name - rope_names.begin());
  if (scaling.type == RopeType::none) return;
  rope.read_required("factor", scaling.factor);
  if (scaling.type == RopeType::linear) return;
  rope.read("original_max_position_embeddings", scaling.original_max_position_embeddings);
  keys.read("original_max_position_embeddings", scaling.original_max_position_embeddings);
  if (scaling.type == RopeType::yarn) return read_yarn(rope, scaling);
  rope.read_required("low_freq_factor", scaling.low_freq_factor);
  rope.read_required("high_freq_factor", scaling.high_freq_factor);
}

void refuse_sliding_windows(const ConfigKeys& keys, const CausalLMConfig& config) {
  constexpr std::string_view reason = "sliding-window attention is not implemented";
  for (const std::string& type : keys.get("layer_types", std::vector<std::string>())) {
    if (type != "full_attention") keys.refuse("layer_types", "only full_attention is implemented");
  }
  if (config.model_type == ModelType::llama || config.model_type == ModelType::mixtral) {
    const int64_t context = config.max_position_embeddings;
    if (keys.get("sliding_window", context) < context) keys.refuse("sliding_window", reason);
  } else if (keys.get("use_sliding_window", false) && !keys.is_null("sliding_window") &&
             (config.model_type == ModelType::qwen3_moe ||
              keys.get<int64_t>("max_window_layers", 28) < config.num_hidden_layers)) {
    keys.refuse("use_sliding_window", reason);
  }
}

void read_experts(const ConfigKeys& keys, CausalLMConfig& config) {
  for (const char* key : expert_count_keys) keys.read(key, config.num_experts);
  if (keys.get("num_local_experts", config.num_experts) != config.num_experts) {
    keys.refuse("num_local_experts", text("num_experts is {}, so keep one of them", config.num_experts));
  }
  keys.read("num_experts_per_tok", config.num_experts_per_tok);
  keys.read("router_aux_loss_coef", config.router_aux_loss_coef);
  if (config.model_type == ModelType::mixtral) {
    if (keys.get("router_jitter_noise", 0.0) == 0) return;
    keys.refuse("router_jitter_noise", "this noise in training is not implemented, so set it to 0");
  }
  keys.read("moe_intermediate_size", config.moe_intermediate_size);
  keys.read("norm_topk_prob", config.norm_topk_prob);
  keys.read("decoder_sparse_step", config.decoder_sparse_step);
  keys.read("mlp_only_layers", config.mlp_only_layers);
}

void read_llama(const ConfigKeys& keys, CausalLMConfig& config) {
  keys.require_one_of("hidden_act", {"silu", "swish"});
  refuse_sliding_windows(keys, config);
  if (keys.is_null("num_key_value_heads")) config.num_key_value_heads.reset();
  keys.read("num_key_value_heads", config.num_key_value_heads);
  keys.read("head_dim", config.head_dim);
  keys.read("rms_norm_eps", config.norm_eps);
  keys.read("attention_dropout", config.attention_dropout);
  if (may_have_attention_bias(config.model_type)) keys.read("attention_bias", config.attention_bias);
  if (config.model_type == ModelType::llama) keys.read("mlp_bias", config.mlp_bias);
  if (may_have_experts(config.model_type)) read_experts(keys, config);
  read_rope(keys, config);
}

void read_gpt2(const ConfigKeys& keys, CausalLMConfig& config) {
  keys.require_one_of("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  keys.require_one_of("scale_attn_weights", {true});
  keys.require_one_of("scale_attn_by_inverse_layer_idx", {false});
  // transformers takes Llama's names for these too, and prefers them.
  for (const SizeKey& size : size_keys) {
    if (size.field != &CausalLMConfig::intermediate_size) keys.read(size.name, config.*size.field);
  }
  if (keys.find("n_inner") == nullptr) {
    config.intermediate_size = 4 * std::clamp<int64_t>(config.hidden_size, 0, std::numeric_limits<int>::max());
  }
  keys.read("layer_norm_epsilon", config.norm_eps);
  keys.read("attn_pdrop", config.attention_dropout);
  keys.read("embd_pdrop", config.embedding_dropout);
  keys.read("resid_pdrop", config.residual_dropout);
}

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json rope_scaling_json(const CausalLMConfig& config) {
  const RopeScaling& scaling = config.rope_scaling;
  if (scaling.type == RopeType::none) return {};
  Json rope{{"rope_type", rope_names.at(static_cast<size_t>(scaling.type))}, {"factor", scaling.factor}};
  if (scaling.type == RopeType::linear) return rope;
  rope["original_max_position_embeddings"] =
      scaling.original_max_position_embeddings.value_or(config.max_position_embeddings);
  if (scaling.type == RopeType::llama3) {
    rope.update({{"low_freq_factor", scaling.low_freq_factor}, {"high_freq_factor", scaling.high_freq_factor}});
    return rope;
  }
  rope.update({{"beta_fast", scaling.beta_fast}, {"beta_slow", scaling.beta_slow}});
  if (scaling.attention_factor) rope["attention_factor"] = *scaling.attention_factor;
  if (!scaling.truncate) rope["truncate"] = false;
  return rope;
}

void write_experts(const CausalLMConfig& config, Json& root) {
  for (const char* key : expert_count_keys) root.erase(key);
  root.update({{expert_count_key(config.model_type), config.num_experts},
               {"num_experts_per_tok", config.num_experts_per_tok},
               {"router_aux_loss_coef", config.router_aux_loss_coef}});
  if (config.model_type == ModelType::mixtral) return;
  root.update({{"moe_intermediate_size", config.expert_width()},
               {"norm_topk_prob", config.norm_topk_prob},
               {"decoder_sparse_step", config.decoder_sparse_step},
               {"mlp_only_layers", config.mlp_only_layers}});
}

void write_llama(const CausalLMConfig& config, Json& root) {
  // Every version of transformers reads the older spelling of the rotary settings.
  root.erase("rope_parameters");
  root.erase("original_max_position_embeddings");
  root.update({{"hidden_act", "silu"},
               {"num_key_value_heads", config.key_value_heads()},
               {"head_dim", config.head_size()},
               {"rms_norm_eps", config.norm_eps},
               {"attention_dropout", config.attention_dropout},
               {"rope_theta", config.rope_theta},
               {"rope_scaling", rope_scaling_json(config)}});
  if (may_have_experts(config.model_type)) write_experts(config, root);
  if (may_have_attention_bias(config.model_type)) root["attention_bias"] = config.attention_bias;
  if (config.model_type == ModelType::llama) root["mlp_bias"] = config.mlp_bias;
  if (root.contains("layer_types")) {
    root["layer_types"] = std::vector<std::string>(config.num_hidden_layers, "full_attention");
  }
}

void write_gpt2(const CausalLMConfig& config, Json& root) {
  for (const SizeKey& size : size_keys) {
    if (root.contains(size.name)) root[size.name] = config.*size.field;
  }
  root.update({{"activation_function", "gelu_new"},
               {"layer_norm_epsilon", config.norm_eps},
               {"attn_pdrop", config.attention_dropout},
               {"embd_pdrop", config.embedding_dropout},
               {"resid_pdrop", config.residual_dropout}});
}

const char* torch_name(DType dtype) {
  if (dtype == DType::f16) return "float16";
  if (dtype == DType::bf16) return "bfloat16";
  if (dtype == DType::f32) return "float32";
  if (dtype == DType::f64) return "float64";
  fail("CausalLMConfig::to_json: the dtype must be floating");
}

/// NaN fails it.
template <class T>
void require_between(const std::string& name, std::string_view key, T value, std::type_identity_t<T> low,
                     std::type_identity_t<T> high) {
  if (value >= low && value <= high) return;
  fail<InputError>("{}: {} is {}; it must be from {} to {}", name, key, value, low, high);
}

void validate_heads(const CausalLMConfig& config, const std::string& name) {
  const bool is_gpt2 = config.model_type == ModelType::gpt2;
  const int64_t heads = config.num_attention_heads;
  if ((is_gpt2 || !config.head_dim) && config.hidden_size % heads != 0) {
    fail<InputError>("{}: {} is {}; it must divide the width of {}", name, is_gpt2 ? "n_head" : "num_attention_heads",
                     heads, config.hidden_size);
  }
  require_between(name, "head_dim", config.head_size(), 1, 1 << 12);
  require_between(name, "num_key_value_heads", config.key_value_heads(), 1, most_heads);
  if (heads % config.key_value_heads() != 0) {
    fail<InputError>("{}: num_key_value_heads is {}; it must divide the {} attention heads", name,
                     config.key_value_heads(), heads);
  }
  if (is_gpt2 && (config.key_value_heads() != heads || config.head_size() * heads != config.hidden_size)) {
    fail<InputError>("{}: GPT-2 has no num_key_value_heads or head_dim of its own; leave them unset", name);
  }
  if (!is_gpt2 && config.head_size() % 2 != 0) {
    fail<InputError>("{}: head_dim is {}; rotary embeddings need an even one", name, config.head_size());
  }
}

void validate_rope(const CausalLMConfig& config, const std::string& name) {
  constexpr double least = 1e-6;
  constexpr double most = 1e15;
  const RopeScaling& scaling = config.rope_scaling;
  require_between(name, "rope_theta", config.rope_theta, 2, most);
  require_between(name, "the rotary factor", scaling.factor, least, most);
  require_between(name, "original_max_position_embeddings", scaling.original_max_position_embeddings.value_or(1), 1,
                  most_positions);
  require_between(name, "low_freq_factor", scaling.low_freq_factor, least, most);
  require_between(name, "high_freq_factor", scaling.high_freq_factor, scaling.low_freq_factor, most);
  require_between(name, "beta_slow", scaling.beta_slow, least, most);
  require_between(name, "beta_fast", scaling.beta_fast, scaling.beta_slow, most);
  require_between(name, "attention_factor", scaling.attention_factor.value_or(1), least, most);
}

void validate_experts(const CausalLMConfig& config, const std::string& name) {
  // Each expert is a few modules, however small it is.
  constexpr int64_t most_in_all_layers = 1 << 16;
  require_between(name, expert_count_key(config.model_type), config.num_experts,
                  config.model_type == ModelType::mixtral ? 1 : 0, most_in_all_layers / config.num_hidden_layers);
  if (config.num_experts > 0) {
    require_between(name, "num_experts_per_tok", config.num_experts_per_tok, 1, config.num_experts);
  }
  require_between(name, "moe_intermediate_size", config.expert_width(), 1, 1 << 20);
  require_between(name, "decoder_sparse_step", config.decoder_sparse_step, 1, 1 << 20);
  require_between(name, "router_aux_loss_coef", config.router_aux_loss_coef, 0, 1e6);
}

/// A field that this type's config.json has no key for would be lost when the model is saved.
void refuse_foreign_settings(const CausalLMConfig& config, const std::string& name) {
  const auto refuse_if = [&](bool is_foreign, const char* field) {
    if (is_foreign) fail<InputError>("{}: {} has no setting {}; leave it unset", name, config.model_type, field);
  };
  const bool is_gpt2 = config.model_type == ModelType::gpt2;
  refuse_if(config.attention_bias && !may_have_attention_bias(config.model_type), "attention_bias");
  refuse_if(config.mlp_bias && config.model_type != ModelType::llama, "mlp_bias");
  refuse_if(config.embedding_dropout != 0 && !is_gpt2, "embedding_dropout");
  refuse_if(config.residual_dropout != 0 && !is_gpt2, "residual_dropout");
  refuse_if(config.rope_scaling.type != RopeType::none && is_gpt2, "rope_scaling");
  refuse_if(config.num_experts != 0 && !may_have_experts(config.model_type), "num_experts");
  if (config.model_type == ModelType::qwen3_moe) return;
  refuse_if(config.moe_intermediate_size.has_value(), "moe_intermediate_size");
  refuse_if(config.decoder_sparse_step != 1, "decoder_sparse_step");
  refuse_if(!config.mlp_only_layers.empty(), "mlp_only_layers");
}

/// Of the matrices, in floating point so that it cannot overflow.
double rough_parameter_count(const CausalLMConfig& config) {
  const bool is_gpt2 = config.model_type == ModelType::gpt2;
  int64_t rows =
      (config.tie_word_embeddings ? 1 : 2) * config.vocab_size + (is_gpt2 ? config.max_position_embeddings : 0);
  for (int64_t layer = 0; layer < config.num_hidden_layers; ++layer) {
    rows += 2 * (config.num_attention_heads + config.key_value_heads()) * config.head_size();
    rows += config.has_experts(layer) ? config.num_experts * (3 * config.expert_width() + 1)
                                      : (is_gpt2 ? 2 : 3) * config.intermediate_size;
  }
  return static_cast<double>(rows) * static_cast<double>(config.hidden_size);
}

}  // namespace

std::string to_string(ModelType type) { return family_of(type).name; }

bool CausalLMConfig::has_experts(int64_t layer) const {
  return num_experts > 0 && decoder_sparse_step > 0 && (layer + 1) % decoder_sparse_step == 0 &&
         std::ranges::find(mlp_only_layers, layer) == mlp_only_layers.end();
}

bool CausalLMConfig::has_experts() const {
  for (int64_t layer = 0; layer < num_hidden_layers; ++layer) {
    if (has_experts(layer)) return true;
  }
  return false;
}

CausalLMConfig CausalLMConfig::from_file(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::filesystem::path file = std::filesystem::is_directory(path, ignored) ? path / "config.json" : path;
  const std::optional<std::string> json = read_config_text(file);
  if (!json) {
    fail<InputError>("{}: there is no such file to read; give the folder of a model in transformers' layout", file);
  }
  CausalLMConfig config = from_json(*json, file.string());
  config.generation_config_json = read_config_text(file.parent_path() / "generation_config.json").value_or("");
  return config;
}

CausalLMConfig CausalLMConfig::from_json(std::string_view json, const std::string& name) {
  const Json root = parse_config(json, name);
  const ConfigKeys keys(root, name + ": ");
  CausalLMConfig config = defaults_of(read_family(keys).type);
  keys.require_one_of("quantization_config", {});
  keys.require_one_of("is_causal", {true});
  keys.require_one_of("add_cross_attention", {false});
  for (const char* key : {"pruned_heads", "per_layer_config"}) keys.require_one_of(key, {Json::object()});

  for (const SizeKey& size : size_keys) keys.read(size.in(config), config.*size.field);
  config.model_type == ModelType::gpt2 ? read_gpt2(keys, config) : read_llama(keys, config);
  keys.read("tie_word_embeddings", config.tie_word_embeddings);
  keys.read("initializer_range", config.initializer_range);
  if (keys.is_null("bos_token_id")) config.bos_token_id.reset();
  if (keys.is_null("eos_token_id")) config.eos_token_ids.clear();
  keys.read("bos_token_id", config.bos_token_id);
  keys.read("eos_token_id", config.eos_token_ids);
  keys.read("pad_token_id", config.pad_token_id);
  config.source_json = json;
  config.validate(name);
  return config;
}

CausalLMConfig CausalLMConfig::smollm2_135m() {
  return {.vocab_size = 49152,
          .hidden_size = 576,
          .intermediate_size = 1536,
          .num_hidden_layers = 30,
          .num_attention_heads = 9,
          .num_key_value_heads = 3,
          .max_position_embeddings = 8192,
          .norm_eps = 1e-5,
          .rope_theta = 100000,
          .tie_word_embeddings = true,
          .initializer_range = 1.0 / 24,
          .bos_token_id = 0,
          .eos_token_ids = {0}};
}

std::string CausalLMConfig::to_json(std::optional<DType> dtype) const {
  validate();
  Json root = source_json.empty() ? Json::object() : parse_config(source_json, "CausalLMConfig::source_json");
  root["model_type"] = family_of(model_type).name;
  root["architectures"] = Json::array({family_of(model_type).architecture});
  for (const SizeKey& size : size_keys) root[size.in(*this)] = this->*size.field;
  model_type == ModelType::gpt2 ? write_gpt2(*this, root) : write_llama(*this, root);
  root["tie_word_embeddings"] = tie_word_embeddings;
  root["initializer_range"] = initializer_range;
  root["bos_token_id"] = or_null(bos_token_id);
  root["pad_token_id"] = or_null(pad_token_id);
  root["eos_token_id"] = eos_token_ids.empty() ? Json() : Json(eos_token_ids);
  if (eos_token_ids.size() == 1) root["eos_token_id"] = eos_token_ids[0];
  if (dtype) root["dtype"] = root["torch_dtype"] = torch_name(*dtype);
  return root.dump(2) + '\n';
}

void CausalLMConfig::validate(const std::string& name) const {
  const bool is_gpt2 = model_type == ModelType::gpt2;
  for (const SizeKey& size : size_keys) require_between(name, size.in(*this), this->*size.field, 1, size.most);
  validate_heads(*this, name);
  validate_rope(*this, name);
  refuse_foreign_settings(*this, name);
  if (may_have_experts(model_type)) validate_experts(*this, name);
  require_between(name, is_gpt2 ? "layer_norm_epsilon" : "rms_norm_eps", norm_eps, 0, 1);
  require_between(name, "initializer_range", initializer_range, 0, 1);
  require_between(name, is_gpt2 ? "attn_pdrop" : "attention_dropout", attention_dropout, 0, 1);
  require_between(name, "embd_pdrop", embedding_dropout, 0, 1);
  require_between(name, "resid_pdrop", residual_dropout, 0, 1);
  if (pad_token_id && !is_gpt2) require_between(name, "pad_token_id", *pad_token_id, -vocab_size, vocab_size - 1);
  constexpr double most_parameters = 2e12;
  if (const double count = rough_parameter_count(*this); count > most_parameters) {
    fail<InputError>("{}: these sizes make {:.3g} parameters, and the limit is {:g}; check them", name, count,
                     most_parameters);
  }
}

}  // namespace tessera::nn
