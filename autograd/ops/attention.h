#pragma once

#include <optional>

#include "../tensor.h"

namespace tessera {

struct AttentionOptions {
  /// Broadcasts to [..., L, S]. A bool mask is true where a query may look; a floating one is added to the scores.
  Tensor attn_mask{};
  double dropout_p = 0;
  bool is_causal = false;         ///< Query i sees keys 0 to i. It combines with the mask.
  std::optional<double> scale{};  ///< Unset: 1 / sqrt(D).
  /// Keys and values may have fewer heads, in dimension -3. Each then serves a run of consecutive query heads.
  bool enable_gqa = false;
};

/// query [..., L, D], key [..., S, D] and value [..., S, E] give [..., L, E]. A query that sees no key gives zeros.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});

struct RotaryOptions {
  double base = 10000;
  int64_t offset = 0;  ///< Added to every position: the tokens already seen, when decoding.
  /// Pairs feature 2i with 2i + 1, as GPT-J does, and not i with i + D / 2, as Llama does.
  bool interleaved = false;
  Tensor positions{};  ///< Broadcasts to [..., L]. Unset: 0 to L - 1.
};

/// Rotates pair i of each token's features in x [..., L, D] by position * base^(-2i / D).
Tensor rotary_embedding(const Tensor& x, const RotaryOptions& options = {});

}  // namespace tessera
