#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "../../core/dtype.h"

namespace tessera::nn {

/// The `model_type` of a config.json.
enum class ModelType : uint8_t { llama, qwen2, qwen3, gpt2, mixtral, qwen3_moe };

enum class RopeType : uint8_t { none, linear, llama3, yarn };

/// How the rotary frequencies are stretched over a longer context than the model was first trained on.
struct RopeScaling {
  RopeType type = RopeType::none;
  double factor = 1;
  /// For llama3 and yarn. The default is `max_position_embeddings`.
  std::optional<int64_t> original_max_position_embeddings{};
  // For llama3.
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  // For yarn.
  double beta_fast = 32;
  double beta_slow = 1;
  std::optional<double> attention_factor{};  ///< The default is 0.1 ln(factor) + 1.
  bool truncate = true;
};

/// The settings of a `CausalLM`, under the names of transformers' LlamaConfig and with its defaults. GPT-2's `n_embd`,
/// `n_layer` and so on are read into the same fields.
struct CausalLMConfig {
  ModelType model_type = ModelType::llama;
  int64_t vocab_size = 32000;
  int64_t hidden_size = 4096;
  int64_t intermediate_size = 11008;
  int64_t num_hidden_layers = 32;
  int64_t num_attention_heads = 32;
  std::optional<int64_t> num_key_value_heads{};  ///< See `key_value_heads`.
  std::optional<int64_t> head_dim{};             ///< See `head_size`.
  /// The context that the model was trained for. Only GPT-2, whose positions are learned, refuses a longer one.
  int64_t max_position_embeddings = 2048;
  double norm_eps = 1e-6;  ///< `rms_norm_eps`, or GPT-2's `layer_norm_epsilon`.
  double rope_theta = 10000;
  RopeScaling rope_scaling{};
  bool attention_bias = false;  ///< For Llama, Qwen3 and Qwen3-MoE. The biases of Qwen2 and GPT-2 are fixed.
  bool mlp_bias = false;        ///< For Llama.
  bool tie_word_embeddings = false;
  double initializer_range = 0.02;
  double attention_dropout = 0;
  double embedding_dropout = 0;  ///< GPT-2's `embd_pdrop`.
  double residual_dropout = 0;   ///< GPT-2's `resid_pdrop`.
  std::optional<int64_t> bos_token_id{};
  std::vector<int64_t> eos_token_ids{};
  /// Except in GPT-2, looking this token up gives its embedding no gradient.
  std::optional<int64_t> pad_token_id{};
  /// The text that the settings were read from. `to_json` takes from it the keys that have no field here.
  std::string source_json{};
  /// The text of any generation_config.json beside the file that was read, which is saved again with the model.
  std::string generation_config_json{};

  // For Mixtral and Qwen3-MoE.
  int64_t num_experts = 0;  ///< Mixtral's `num_local_experts`.
  int64_t num_experts_per_tok = 2;
  /// The coefficient that the balance loss is meant to have. The model itself does not add that loss.
  double router_aux_loss_coef = 0.001;
  // For Qwen3-MoE.
  std::optional<int64_t> moe_intermediate_size{};  ///< See `expert_width`.
  bool norm_topk_prob = false;                     ///< Mixtral always does this.
  int64_t decoder_sparse_step = 1;                 ///< Only every nth layer has experts, and the others an MLP.
  std::vector<int64_t> mlp_only_layers{};          ///< These have an MLP in any case.

  /// Reads a config.json, given the file or its folder. Throws InputError, naming the file and the key, for a setting
  /// that is invalid, or that changes the arithmetic and is not implemented.
  static CausalLMConfig from_file(const std::filesystem::path& path);
  /// The same for a text, which errors call `name`.
  static CausalLMConfig from_json(std::string_view json, const std::string& name = "config.json");
  /// Returns the settings of SmolLM2-135M, a small Llama.
  static CausalLMConfig smollm2_135m();

  /// Returns a config.json for transformers 4 and 5. Pass the `dtype` of the weights that it is saved with, which
  /// transformers then computes in.
  std::string to_json(std::optional<DType> dtype = {}) const;
  /// Throws InputError, with a message that starts with `name`, unless the settings describe a model.
  void validate(const std::string& name = "CausalLMConfig") const;

  int64_t key_value_heads() const { return num_key_value_heads.value_or(num_attention_heads); }
  int64_t head_size() const { return head_dim ? *head_dim : hidden_size / num_attention_heads; }
  int64_t expert_width() const { return moe_intermediate_size.value_or(intermediate_size); }
  /// Returns whether a layer has a mixture of experts in place of its MLP.
  bool has_experts(int64_t layer) const;
  /// Returns whether any layer has.
  bool has_experts() const;
};

/// Returns the name that config.json uses, such as "qwen2".
std::string to_string(ModelType type);

}  // namespace tessera::nn
