// One decoder for every ModelType. Each of its layers computes
//
//     x = x + attention(norm(x))
//     x = x + mlp(norm(x))
//
//              norm        positions   q, k and v                         MLP
//     Llama    RMSNorm     rotary      three projections                  down(silu(gate(x)) * up(x))
//     Qwen2    RMSNorm     rotary      with biases                        the same
//     Qwen3    RMSNorm     rotary      with a norm on each q and k head   the same
//     GPT-2    LayerNorm   learned     one projection                     down(gelu(up(x)))
//
// Mixtral is Llama, and Qwen3-MoE is Qwen3, with a MixtureOfExperts in place of all or some of the MLPs.
//
// Nothing here knows how many heads there are, only their size, so the same code runs on a tensor rank's share of them.

#include "nn/models/causal_lm.h"

#include <cmath>

#include "autograd/modes.h"
#include "autograd/ops/activation.h"
#include "autograd/ops/attention.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/dropout.h"
#include "autograd/ops/elementwise.h"
#include "autograd/ops/loss.h"
#include "core/errors/fail.h"
#include "nn/containers.h"
#include "nn/context_parallel.h"
#include "nn/experts/routing.h"
#include "nn/init.h"
#include "nn/models/head_loss.h"
#include "nn/models/rotary_frequencies.h"
#include "nn/normalization.h"

namespace tessera {
namespace detail {
namespace {

using nn::CausalLMConfig;
using nn::ModelType;
using Tensors = std::vector<Tensor>;

bool is_gpt2(const CausalLMConfig& config) { return config.model_type == ModelType::gpt2; }

/// The modules that transformers names differently in GPT-2.
struct DecoderNames {
  const char* stack;
  const char* embedding;
  const char* layers;
  const char* attention_norm;
  const char* attention;
  const char* attention_output;
  const char* mlp_norm;
  const char* up;
  const char* down;
  const char* final_norm;
};

DecoderNames names_of(const CausalLMConfig& config) {
  if (is_gpt2(config)) return {"transformer", "wte", "h", "ln_1", "attn", "c_proj", "ln_2", "c_fc", "c_proj", "ln_f"};
  return {"model",   "embed_tokens", "layers", "input_layernorm", "self_attn", "o_proj", "post_attention_layernorm",
          "up_proj", "down_proj",    "norm"};
}

std::shared_ptr<nn::Linear> make_projection(int64_t in, int64_t out, bool bias, double deviation) {
  auto layer = std::make_shared<nn::Linear>(in, out, nn::LinearOptions{.bias = bias});
  nn::init::normal_(layer->weight, 0, deviation);
  if (bias) nn::init::zeros_(layer->bias);
  return layer;
}

/// GPT-2 starts the projections that add to the residual stream smaller, so that their sum does not grow with depth.
double residual_deviation(const CausalLMConfig& config) {
  return config.initializer_range / (is_gpt2(config) ? std::sqrt(2 * config.num_hidden_layers) : 1);
}

std::shared_ptr<nn::Module> make_norm(const CausalLMConfig& config, int64_t width) {
  if (is_gpt2(config)) return std::make_shared<nn::LayerNorm>(width, nn::LayerNormOptions{.eps = config.norm_eps});
  return std::make_shared<nn::RMSNorm>(width, nn::RMSNormOptions{.eps = config.norm_eps});
}

std::shared_ptr<nn::Embedding> make_table(const CausalLMConfig& config, int64_t rows, std::optional<int64_t> padding) {
  auto table = std::make_shared<nn::Embedding>(rows, config.hidden_size,
                                               nn::EmbeddingOptions{.padding_idx = padding, .zero_padding_row = false});
  nn::init::normal_(table->weight, 0, config.initializer_range);
  return table;
}

/// What attention needs to know of the tokens, besides their values.
struct TokenContext {
  Tensor rotation{};   ///< From `rotary_table`. GPT-2 has none.
  Tensor positions{};  ///< Defined if documents are packed.
  const nn::AttentionFunction* attend = nullptr;
};

using ContextModule = nn::ModuleOf<Tensor(const Tensor&, const TokenContext&)>;

class DecoderAttention : public ContextModule {
 public:
  DecoderAttention(const CausalLMConfig& config, int64_t layer)
      : layer_(layer), head_size_(config.head_size()), dropout_(config.attention_dropout) {
    const int64_t width = config.hidden_size;
    const int64_t queries = config.num_attention_heads * head_size_;
    const int64_t keys = config.key_value_heads() * head_size_;
    const bool output_bias = config.attention_bias || is_gpt2(config);
    const bool input_bias = output_bias || config.model_type == ModelType::qwen2;
    const auto add_input = [&](const char* name, int64_t outputs) {
      inputs_.push_back(&add(name, make_projection(width, outputs, input_bias, config.initializer_range)));
    };
    if (is_gpt2(config)) {
      add_input("c_attn", 3 * queries);
    } else {
      add_input("q_proj", queries);
      add_input("k_proj", keys);
      add_input("v_proj", keys);
    }
    output_ = &add(names_of(config).attention_output,
                   make_projection(queries, width, output_bias, residual_deviation(config)));
    if (config.model_type != ModelType::qwen3 && config.model_type != ModelType::qwen3_moe) return;
    query_norm_ = &add("q_norm", make_norm(config, head_size_));
    key_norm_ = &add("k_norm", make_norm(config, head_size_));
  }

  Tensor forward(const Tensor& x, const TokenContext& context) override {
    Tensors qkv;
    for (nn::Linear* projection : inputs_) qkv.push_back((*projection)(x));
    if (qkv.size() == 1) qkv = qkv[0].chunk(3, -1);
    const Tensor query = heads_of(qkv[0], query_norm_, context.rotation);
    const Tensor key = heads_of(qkv[1], key_norm_, context.rotation);
    const Tensor value = heads_of(qkv[2], nullptr, {});
    const Tensor mixed = context.attend != nullptr
                             ? (*context.attend)(layer_, query, key, value)
                             : scaled_dot_product_attention(query, key, value,
                                                            {.dropout_p = is_training() ? dropout_ : 0,
                                                             .is_causal = true,
                                                             .enable_gqa = true,
                                                             .positions = context.positions});
    return (*output_)(mixed.transpose(1, 2).flatten(2));
  }

 private:
  /// Maps [B, L, heads * D] to [B, heads, L, D].
  Tensor heads_of(const Tensor& projected, nn::Module* norm, const Tensor& rotation) const {
    Tensor heads = projected.unflatten(-1, {projected.size(-1) / head_size_, head_size_});
    if (norm != nullptr) heads = (*norm)(heads).to(projected.dtype());
    heads = heads.transpose(1, 2);
    return rotation.defined() ? rotary_embedding(heads, {.table = rotation}) : heads;
  }

  int64_t layer_;
  int64_t head_size_;
  double dropout_;
  std::vector<nn::Linear*> inputs_;
  nn::Linear* output_ = nullptr;
  nn::Module* query_norm_ = nullptr;
  nn::Module* key_norm_ = nullptr;
};

class DecoderMLP : public nn::Module {
 public:
  explicit DecoderMLP(const CausalLMConfig& config) {
    const int64_t width = config.hidden_size;
    const int64_t inner = config.intermediate_size;
    const bool bias = config.mlp_bias || is_gpt2(config);
    if (!is_gpt2(config)) gate_ = &add("gate_proj", make_projection(width, inner, bias, config.initializer_range));
    up_ = &add(names_of(config).up, make_projection(width, inner, bias, config.initializer_range));
    down_ = &add(names_of(config).down, make_projection(inner, width, bias, residual_deviation(config)));
  }

  Tensor forward(const Tensor& x) override {
    if (gate_ == nullptr) return (*down_)(gelu((*up_)(x), GeluForm::tanh));
    const Tensor gate = (*gate_)(x);
    return (*down_)(swiglu(gate, (*up_)(x)));
  }

 private:
  nn::Linear* gate_ = nullptr;
  nn::Linear* up_ = nullptr;
  nn::Linear* down_ = nullptr;
};

std::shared_ptr<nn::Module> make_mlp(const CausalLMConfig& config, int64_t layer) {
  if (!config.has_experts(layer)) return std::make_shared<DecoderMLP>(config);
  nn::MixtureOfExpertsOptions options{.top_k = config.num_experts_per_tok};
  if (config.model_type == ModelType::mixtral) {
    options.projection_names = {"w1", "w3", "w2"};
  } else {
    options.norm_topk_prob = config.norm_topk_prob;
  }
  auto mixture =
      std::make_shared<nn::MixtureOfExperts>(config.hidden_size, config.expert_width(), config.num_experts, options);
  for (const Tensor& weight : mixture->parameters()) nn::init::normal_(weight, 0, config.initializer_range);
  return mixture;
}

class DecoderLayer : public ContextModule {
 public:
  DecoderLayer(const CausalLMConfig& config, int64_t layer)
      : attention_norm_(add(names_of(config).attention_norm, make_norm(config, config.hidden_size))),
        attention_(add<DecoderAttention>(names_of(config).attention, config, layer)),
        mlp_norm_(add(names_of(config).mlp_norm, make_norm(config, config.hidden_size))),
        mlp_(add(config.model_type == ModelType::mixtral ? "block_sparse_moe" : "mlp", make_mlp(config, layer))),
        dropout_(config.residual_dropout) {}

  Tensor forward(const Tensor& x, const TokenContext& context) override {
    const Tensor attended = x + dropout(attention_(attention_norm_(x), context), dropout_, is_training());
    return attended + dropout(mlp_(mlp_norm_(attended)), dropout_, is_training());
  }

 private:
  nn::Module& attention_norm_;
  DecoderAttention& attention_;
  nn::Module& mlp_norm_;
  nn::Module& mlp_;
  double dropout_;
};

enum class SideInput : uint8_t { labels, positions };

Tensor side_input(const Tensors& side_inputs, SideInput which) {
  const auto index = static_cast<size_t>(which);
  return index < side_inputs.size() ? side_inputs[index] : Tensor();
}

void check_decoder_inputs(const CausalLMConfig& config, const Tensor& tokens, const Tensors& side_inputs) {
  if (tokens.dim() != 2 || tokens.size(1) == 0 || is_floating_point(tokens.dtype())) {
    fail("CausalLM: the tokens are {} {}; they must be integers [B, L], with L at least 1", tokens.dtype(),
         tokens.shape());
  }
  if (side_inputs.size() > 2) {
    fail("CausalLM: it got {} side inputs; it takes labels and positions", side_inputs.size());
  }
  const Tensor labels = side_input(side_inputs, SideInput::labels);
  if (labels.defined() && labels.shape() != tokens.shape()) {
    fail("CausalLM: the labels are {} and the tokens {}; give one label a token", labels.shape(), tokens.shape());
  }
  const Tensor positions = side_input(side_inputs, SideInput::positions);
  if (positions.defined() && positions.shape() != tokens.shape() && positions.shape() != Shape{tokens.size(1)}) {
    fail("CausalLM: the positions are {} and the tokens {}; they must be [B, L] or [L]", positions.shape(),
         tokens.shape());
  }
  if (is_gpt2(config) && !positions.defined() && nn::sequence_length(tokens) > config.max_position_embeddings) {
    fail<InputError>("CausalLM: the sequences have {} tokens, and this GPT-2 has {} positions; shorten them",
                     nn::sequence_length(tokens), config.max_position_embeddings);
  }
}

CausalLMConfig validated(const CausalLMConfig& config) {
  config.validate();
  return config;
}

}  // namespace

/// Everything below the head. Its parts are called one by one, since a pipeline may split them.
class DecoderStack : public nn::ModuleBase {
 public:
  /// `config` outlives it.
  explicit DecoderStack(const CausalLMConfig& config) : config_(config) {
    const DecoderNames names = names_of(config);
    words_ = &add(names.embedding,
                  make_table(config, config.vocab_size, is_gpt2(config) ? std::nullopt : config.pad_token_id));
    if (is_gpt2(config)) places_ = &add("wpe", make_table(config, config.max_position_embeddings, std::nullopt));
    layers_ = &add<nn::ModuleList<nn::ModuleBase>>(names.layers);
    for (int64_t index = 0; index < config.num_hidden_layers; ++index) layers_->append<DecoderLayer>(config, index);
    norm_ = &add(names.final_norm, make_norm(config, config.hidden_size));
  }

  const Tensor& word_table() const { return words_->weight; }

  /// Returns the stream that passes from layer to layer: the hidden states and, except in GPT-2, the rotary table.
  Tensors embed(const Tensor& tokens, const Tensor& given_positions) {
    const Tensor positions = given_positions.defined() ? given_positions : nn::sequence_positions(tokens);
    const Tensor x = (*words_)(tokens);
    if (places_ != nullptr) return {dropout(x + (*places_)(positions), config_.embedding_dropout, is_training())};
    return {x, rotary_table(positions.unsqueeze(-2), rotary_frequencies(config_, x.device()),
                            {.attention_factor = rotary_attention_factor(config_.rope_scaling), .dtype = x.dtype()})};
  }

  Tensors run_layer(int64_t index, Tensors stream, TokenContext context) {
    if (places_ == nullptr) context.rotation = stream.at(1);
    stream[0] = static_cast<DecoderLayer&>((*layers_)[index])(stream[0], context);
    return stream;
  }

  Tensor normalize(const Tensor& x) { return (*norm_)(x); }

 private:
  const CausalLMConfig& config_;
  nn::Embedding* words_ = nullptr;
  nn::Embedding* places_ = nullptr;
  nn::ModuleList<nn::ModuleBase>* layers_ = nullptr;
  nn::Module* norm_ = nullptr;
};

}  // namespace detail

namespace nn {

using namespace detail;

CausalLM::CausalLM(const CausalLMConfig& config)
    : config_(validated(config)),
      stack_(add<DecoderStack>(names_of(config).stack, config_)),
      head_(add("lm_head", make_projection(config.hidden_size, config.vocab_size, false, config.initializer_range))) {
  if (config.tie_word_embeddings) head_.weight = stack_.word_table();
  const DecoderNames names = names_of(config);
  const auto in_stack = [&](const std::string& name) { return text("{}.{}", names.stack, name); };

  std::vector tables{in_stack(names.embedding)};
  if (is_gpt2(config)) tables.push_back(in_stack("wpe"));
  const auto embed = [this](const Tensors& inputs, const Tensors& side) {
    check_decoder_inputs(config_, inputs.at(0), side);
    return stack_.embed(inputs[0], side_input(side, SideInput::positions));
  };
  add_segment({.uses = tables, .is_layer = false, .run_with_side_inputs = embed});

  for (int64_t index = 0; index < config.num_hidden_layers; ++index) {
    const auto layer = [this, index](const Tensors& stream, const Tensors& side) {
      return stack_.run_layer(index, stream, {.positions = side_input(side, SideInput::positions)});
    };
    add_segment({.uses = {in_stack(text("{}.{}", names.layers, index))}, .run_with_side_inputs = layer});
  }

  const std::vector<MixtureOfExperts*> mixtures = mixtures_in(stack_);
  const auto router = mixtures.empty() ? nullptr : RouterState::of(*mixtures.front());
  const auto predict = [this, router](const Tensors& stream, const Tensors& side) -> Tensors {
    // The head is not skipped altogether, because ZeRO-3 learns its order of all-gathers from the first pass.
    const bool is_dropped = router != nullptr && router->is_only_counting;
    const auto needed = [&](const Tensor& x) { return is_dropped && x.defined() ? x.slice(1, 0, 1) : x; };
    const Tensor hidden = stack_.normalize(needed(stream.at(0)));
    const Tensor labels = needed(side_input(side, SideInput::labels));
    if (!labels.defined()) return {head_(hidden)};
    const Tensor count = (labels != CrossEntropyOptions().ignore_index).sum();
    return {summed_head_loss(head_, hidden, labels) / maximum(count, 1)};
  };
  add_segment({.uses = {in_stack(names.final_norm), "lm_head"}, .is_layer = false, .run_with_side_inputs = predict});
}

Tensor CausalLM::logits(const Tensor& tokens, const Tensor& positions) { return (*this)(tokens, {{}, positions}); }

Tensor CausalLM::loss(const Tensor& tokens, const Tensor& labels, const Tensor& positions) {
  if (!labels.defined()) fail("CausalLM::loss: the labels are undefined; for the logits, call the model");
  return (*this)(tokens, {labels, positions});
}

Tensor CausalLM::next_token_logits(const Tensor& tokens, const Tensor& positions, const AttentionFunction& attention) {
  if (!attention) fail("CausalLM::next_token_logits: the attention function is empty");
  const auto run = [&](const Tensors& inputs) {
    check_decoder_inputs(config_, inputs.at(0), {{}, inputs.at(1)});
    Tensors stream = stack_.embed(inputs[0], inputs[1]);
    for (int64_t index = 0; index < config_.num_hidden_layers; ++index) {
      stream = stack_.run_layer(index, std::move(stream), {.attend = &attention});
    }
    return Tensors{head_(stack_.normalize(stream[0].select(1, -1)))};
  };
  // A backward pass could recompute a layer after `attention` is gone.
  const NoGradGuard no_grad;
  return ModuleCallGuard(*this).run_with_hooks({tokens, positions}, run).at(0);
}

}  // namespace nn
}  // namespace tessera
