#pragma once

#include <cstdint>
#include <vector>

#include "../autograd/tensor.h"

// Shards a linear layer's weights by hand, for example to convert files. `parallelize` needs none of this.
namespace tessera::dist {

enum class SliceKind : uint8_t {
  plain,   ///< Nothing is sharded or transposed.
  column,  ///< The outputs and the bias are sharded.
  row,     ///< The inputs are sharded, and the bias is replicated.
};

struct LinearWeights {
  Tensor weight;  ///< [out, in]
  Tensor bias{};  ///< May be undefined.
};

struct SliceOptions {
  /// The number of equal parts in the sharded dimension, each sharded separately. Use 3 for a fused q, k and v.
  int64_t n_cast = 1;
  std::vector<int64_t> parts{};  ///< The sizes of unequal parts, instead of `n_cast`.
  bool transposed = false;       ///< The full weight is stored [in, out]. Shards are still [out, in].
};

/// Returns a copy of one rank's shard. Throws InputError, with the sizes that would work, unless the shards are equal.
LinearWeights slice_linear(const LinearWeights& whole, SliceKind kind, int rank, int ranks,
                           const SliceOptions& options = {});
/// Inverts `slice_linear` exactly, given every rank's shard in order and the same options.
LinearWeights join_linear(const std::vector<LinearWeights>& slices, SliceKind kind, const SliceOptions& options = {});

}  // namespace tessera::dist
