#pragma once

#include <functional>

#include "../linear.h"
#include "../segmented.h"
#include "causal_lm_config.h"

namespace tessera {

namespace detail {
class DecoderStack;
}  // namespace detail

namespace nn {

/// Stands in for the causal attention of each layer, as a key and value cache must. It maps the new tokens' query
/// [B, heads, L, D], key and value [B, key heads, L, D], after their rotation, to [B, heads, L, D]. Under tensor
/// parallelism these are the rank's own heads.
using AttentionFunction =
    std::function<Tensor(int64_t layer, const Tensor& query, const Tensor& key, const Tensor& value)>;

/// A decoder-only language model: Llama, Qwen2, Qwen3, GPT-2, Mixtral or Qwen3-MoE, with the parameter names of
/// transformers' files and with its initialisation. Every projection outside a `MixtureOfExperts` is a `Linear`, so
/// GPT-2's weights are the transposes of those in the files.
///
/// `model(tokens)` maps token ids [B, L] to logits [B, L, V]. The side inputs (see `Segmented`) are labels and
/// positions, in that order, and each may be undefined or left out. With labels, the output is that of `loss`.
///
/// Positions [B, L] restart at 0 where a document starts, and a token attends only within its own document.
class CausalLM : public Segmented {
 public:
  using Options = CausalLMConfig;
  /// Allocates no weights: each is filled when it is first needed.
  explicit CausalLM(const CausalLMConfig& config);

  const CausalLMConfig& config() const { return config_; }

  /// Returns the logits [B, L, V] of packed documents.
  Tensor logits(const Tensor& tokens, const Tensor& positions = {});
  /// Returns the mean cross-entropy over the labels [B, L] that are not -100, or 0 if there is none. `labels[b][i]` is
  /// the token that follows `tokens[b][i]`. The logits are never all in memory. It includes no `BalanceLoss`.
  Tensor loss(const Tensor& tokens, const Tensor& labels, const Tensor& positions = {});
  /// One step of generation, with gradients off: returns the logits [B, V] that follow the last of `tokens` [B, L].
  /// `positions` ([B, L] or [L]) only place the tokens, and `attention` decides what each one sees. It needs a layout
  /// without a pipeline.
  Tensor next_token_logits(const Tensor& tokens, const Tensor& positions, const AttentionFunction& attention);

 private:
  CausalLMConfig config_;
  detail::DecoderStack& stack_;
  Linear& head_;
};

}  // namespace nn
}  // namespace tessera
