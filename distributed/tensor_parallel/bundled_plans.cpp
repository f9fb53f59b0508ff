#include "distributed/tensor_parallel/bundled_plans.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/errors/fail.h"
#include "distributed/tensor_parallel/partition.h"
#include "distributed/tensor_plan.h"
#include "nn/mixture_of_experts.h"
#include "nn/models/causal_lm.h"
#include "nn/models/classifiers.h"
#include "nn/models/vit.h"
#include "nn/module_state.h"
#include "nn/transformer.h"

namespace tessera::dist {
namespace {

Plan causal_lm_plan(const nn::CausalLMConfig& config) {
  const int64_t head_dim = config.head_size();
  if (config.model_type == nn::ModelType::gpt2) {
    return {{"transformer.wte", vocabulary()},
            {"transformer.h.*.attn.c_attn", column({.n_cast = 3, .head_dim = head_dim})},
            {"transformer.h.*.mlp.c_fc", column()},
            {"transformer.h.*.*.c_proj", row()},
            {"transformer.h.*", sequence()},
            {"lm_head", vocabulary()}};
  }
  const bool may_lack_mlps = config.has_experts();
  return {{"model.embed_tokens", vocabulary()},
          {"model.layers.*.self_attn.q_proj", column({.head_dim = head_dim})},
          {"model.layers.*.self_attn.k_proj", column({.head_dim = head_dim, .replicate_heads = true})},
          {"model.layers.*.self_attn.v_proj", column({.head_dim = head_dim, .replicate_heads = true})},
          {"model.layers.*.self_attn.*_norm", sum_gradients(), /*optional=*/true},
          {"model.layers.*.self_attn.o_proj", row()},
          {"model.layers.*.mlp.gate_proj", column(), may_lack_mlps},
          {"model.layers.*.mlp.up_proj", column(), may_lack_mlps},
          {"model.layers.*.mlp.down_proj", row(), may_lack_mlps},
          {of_type<nn::MixtureOfExperts>(), split_experts(), /*optional=*/true},
          {"model.layers.*", sequence()},
          {"lm_head", vocabulary()}};
}

}  // namespace

Plan transformer_plan() {
  using Block = nn::TransformerBlock;
  return {{of_type<Block>("attn.qkv"), column()},
          {of_type<Block>("attn.proj"), row()},
          {of_type<Block>("mlp.fc1"), column()},
          {of_type<Block>("mlp.fc2"), row()},
          {of_type<Block>(), sequence()}};
}

Plan bundled_plan(const nn::ModuleBase& model) {
  using namespace nn::models;
  if (const auto* decoder = dynamic_cast<const nn::CausalLM*>(&model)) return causal_lm_plan(decoder->config());
  if (dynamic_cast<const ViT*>(&model) != nullptr) return transformer_plan();
  if (dynamic_cast<const MLP*>(&model) != nullptr || dynamic_cast<const ConvNet*>(&model) != nullptr) {
    return {{"fc1", column()}, {"fc2", row()}};
  }
  detail::fail<InputError>(
      "parallelize: {} has no plan for tensor parallelism, as MLP, ConvNet, ViT and CausalLM do; use 1 tensor rank, or "
      "give a plan",
      detail::class_name(model));
}

}  // namespace tessera::dist

namespace tessera::detail {

void require_bundled_plan_fits(const nn::ModuleBase& model, int ranks) {
  const auto* decoder = dynamic_cast<const nn::CausalLM*>(&model);
  if (decoder == nullptr) return;
  const nn::CausalLMConfig& config = decoder->config();
  const int64_t key_heads = config.key_value_heads();
  std::set<int64_t> widths;
  for (int64_t layer = 0; layer < config.num_hidden_layers; ++layer) {
    widths.insert(config.has_experts(layer) ? config.expert_width() : config.intermediate_size);
  }
  const auto fits = [&](int64_t count) {
    return config.num_attention_heads % count == 0 && (key_heads % count == 0 || count % key_heads == 0) &&
           std::ranges::all_of(widths, [&](int64_t width) { return width % count == 0; }) && count <= config.vocab_size;
  };
  if (fits(ranks)) return;
  fail<InputError>(
      "parallelize: {} tensor ranks cannot split a model with {} heads, {} key heads, an MLP of width {} and {} token "
      "ids; use {} tensor ranks",
      ranks, config.num_attention_heads, key_heads, fmt::format("{}", fmt::join(widths, " or ")), config.vocab_size,
      rank_counts_where(fits));
}

}  // namespace tessera::detail
