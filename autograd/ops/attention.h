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
  /// Causal attention whose queries are the last L of the S keys, as with a key and value cache: query i attends to
  /// keys 0 to i + S - L. It takes precedence over `is_causal`.
  bool causal_lower_right = false;
  /// Integer positions of the keys, [S] or [B, S], where B is the query's first dimension. A document starts at each 0,
  /// and a query attends only within its own document. Unless L equals S, this needs `causal_lower_right`.
  Tensor positions{};
};

/// Maps query [..., L, D], key [..., S, D] and value [..., S, E] to [..., L, E]. A fully masked query gives zeros.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options = {});

struct RotaryOptions {
  double base = 10000;
  int64_t offset = 0;  ///< Added to every position. When decoding, pass the number of tokens already seen.
  /// If true, pairs feature 2i with 2i + 1, as GPT-J does. Otherwise pairs i with i + D / 2, as Llama does.
  bool interleaved = false;
  /// Broadcasts to [..., L]. The default is 0 to L - 1 or, under context parallelism, the rank's part of the sequence.
  Tensor positions{};
  /// Cosines and sines from `rotary_table`, which broadcast to x. They replace `base`, `offset` and `positions`.
  Tensor table{};
};

/// Applies rotary position embeddings to x [..., L, D]: feature pair i is rotated by position * base^(-2i / D).
/// The result is contiguous, except that with a `table` it may keep the memory order of x.
Tensor rotary_embedding(const Tensor& x, const RotaryOptions& options = {});

struct RotaryTableOptions {
  double attention_factor = 1;  ///< Multiplies the cosines and sines, as YaRN does.
  DType dtype = DType::f32;     ///< The dtype of the tensors to rotate. The table is f64 for f64, and otherwise f32.
};

namespace detail {
Tensor make_rotary_table(const Tensor& positions, const Tensor& frequencies, const RotaryTableOptions& options);
}  // namespace detail

/// Maps positions [..., L] and frequencies [D / 2] to [..., L, D]: the cosines of position * frequency, then the sines.
/// A model computes this once for all its layers. For heads [B, H, L, D] and positions [B, L], pass
/// `positions.unsqueeze(1)`. It is a template so that a program's own `rotary_table` is preferred.
template <class = void>
Tensor rotary_table(const Tensor& positions, const Tensor& frequencies, const RotaryTableOptions& options = {}) {
  return detail::make_rotary_table(positions, frequencies, options);
}

}  // namespace tessera
