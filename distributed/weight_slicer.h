#pragma once

#include <cstdint>
#include <vector>

#include "../autograd/tensor.h"

// Cuts a linear layer's weights into ranks' parts by hand, as for converting files. `parallelize` needs none of this.
namespace tessera::dist {

enum class SliceKind : uint8_t {
  plain,   ///< Nothing is cut, or transposed.
  column,  ///< The outputs are cut, and the bias with them.
  row,     ///< The inputs are cut, and the bias stays whole.
};

struct LinearWeights {
  Tensor weight;  ///< [out, in]
  Tensor bias{};  ///< May be undefined.
};

struct SliceOptions {
  /// What is cut consists of this many equal parts, and a rank gets its share of each: 3 for a fused q, k and v.
  int64_t n_cast = 1;
  std::vector<int64_t> parts{};  ///< Instead of `n_cast`, the sizes of unequal parts.
  bool transposed = false;       ///< The whole weight is stored [in, out]. Slices are still [out, in].
};

/// A copy of one rank's part. Throws InputError, with the sizes that would work, unless the parts come out equal.
LinearWeights slice_linear(const LinearWeights& whole, SliceKind kind, int rank, int ranks,
                           const SliceOptions& options = {});
/// Undoes `slice_linear` bit for bit, given every rank's part in order and the same options.
LinearWeights join_linear(const std::vector<LinearWeights>& slices, SliceKind kind, const SliceOptions& options = {});

}  // namespace tessera::dist
