#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "autograd/ops/attention.h"
#include "core/array/array.h"

// What operations know of context parallelism, in which each rank runs the model on a part of every sequence. Attention
// hands its work to the ranks together, and positions and random draws take their places in the whole sequence. A
// dimension is taken to hold the rank's tokens if it has their number. `distributed` implements the two interfaces.
namespace tessera::detail {

/// The collectives among the ranks that hold the parts of a sequence. Both are differentiable.
class SequenceExchange {
 public:
  virtual ~SequenceExchange() = default;
  /// `scaled_dot_product_attention`, for arguments that have passed its first checks.
  virtual Tensor attend(const Tensor& query, const Tensor& key, const Tensor& value,
                        const AttentionOptions& options) const = 0;
  /// Joins the ranks' parts along `dim`.
  virtual Tensor gather(const Tensor& part, int64_t dim) const = 0;
};

/// Follows the tokens through a model, and throws where it would need another rank's.
class TokenChecker {
 public:
  virtual ~TokenChecker() = default;
  /// Declares that `dim` holds the rank's tokens.
  virtual void mark(const Array& array, int dim) = 0;
  virtual void check_view(std::string_view op, const Array& source, const Array& view) = 0;
};

/// The default stands for a sequence that is not split.
struct SequenceSplit {
  int rank = 0;
  int ranks = 1;
  // This rank holds `count` of the `whole` tokens, from `first` on.
  int64_t first = 0;
  int64_t count = 0;
  int64_t whole = 0;
  /// If set, this dimension of a random draw is the one that is split. Inside attention, it is that of the heads.
  std::optional<int> draw_dim{};
  const SequenceExchange* exchange = nullptr;
  /// Null in most passes. Code that regroups tokens, but computes each one's result from it alone, clears it meanwhile.
  TokenChecker* checker = nullptr;

  bool is_split(int64_t size) const { return ranks > 1 && size == count; }
};

/// That of the calling thread. It is set for all of `forward_backward` or `evaluate`, so recomputations see it too.
SequenceSplit& sequence_split();

/// `arange(count)`, or the positions of this rank's tokens if there are `count` of those.
Tensor token_positions(int64_t count, const TensorOptions& options);

/// The number of elements from one token to the next in a row-major draw, if it has the rank's tokens. `rows` is the
/// size of its first dimension for each sample.
std::optional<int64_t> token_stride_of_draw(const Shape& shape, int64_t rows, bool ends_in_features);

}  // namespace tessera::detail
