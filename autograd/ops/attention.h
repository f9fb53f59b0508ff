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
};

/// query [..., L, D], key [..., S, D] and value [..., S, E] give [..., L, E]. A query that sees no key gives zeros.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});

}  // namespace tessera
