#pragma once

#include <unordered_map>
#include <vector>

#include "autograd/engine/tensor_impl.h"
#include "core/array/placement.h"

namespace tessera::detail {

/// What tensor and pipeline parallelism ask for a parameter or buffer. They only declare it; the engine moves the data.
struct TensorLayout {
  /// This tensor rank's part; unset where every one holds the whole.
  std::optional<Slice> slice;
  /// Every tensor rank holds the whole but computes only a part of its gradient, so the parts are summed.
  bool gradient_is_partial = false;
  /// The model chunks that use it, ascending; chunk c runs on stage c % stages. Empty means chunk 0.
  std::vector<int> chunks;
};

using LayoutMap = std::unordered_map<const TensorImpl*, TensorLayout>;

}  // namespace tessera::detail
