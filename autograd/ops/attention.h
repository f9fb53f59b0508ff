#pragma once

#include <optional>

#include "../tensor.h"

namespace tessera {

struct AttentionOptions {
  /// Broadcasts to [..., L, S]. A bool mask is true where a query may attend; a float mask is added to the scores.
  Tensor attn_mask{};
  double dropout_p = 0;
  bool is_causal = false;         ///< Query i attends to keys 0 to i. This can be combined with a mask.
  std::optional<double> scale{};  ///< The default is 1 / sqrt(D).
  /// Grouped-query attention: consecutive query heads share one key and value head (dimension -3).
  bool enable_gqa = false;
};

/// Maps query [..., L, D], key [..., S, D] and value [..., S, E] to [..., L, E]. A fully masked query gives zeros.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});

struct RotaryOptions {
  double base = 10000;
  int64_t offset = 0;  ///< Added to every position. When decoding, pass the number of tokens already seen.
  /// If true, pairs feature 2i with 2i + 1, as GPT-J does. Otherwise pairs i with i + D / 2, as Llama does.
  bool interleaved = false;
  Tensor positions{};  ///< Broadcasts to [..., L]. The default is 0 to L - 1.
};

/// Applies rotary position embeddings to x [..., L, D]: feature pair i is rotated by position * base^(-2i / D).
Tensor rotary_embedding(const Tensor& x, const RotaryOptions& options = {});

}  // namespace tessera
