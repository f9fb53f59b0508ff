#pragma once

#include <vector>

#include "../tensor.h"

namespace tessera {

/// The result has the promoted dtype.
Tensor cat(const std::vector<Tensor>& tensors, int64_t dim = 0);
Tensor stack(const std::vector<Tensor>& tensors, int64_t dim = 0);

enum class PadMode : uint8_t { constant, reflect, replicate };

struct PadOptions {
  PadMode mode = PadMode::constant;
  Scalar value = 0;
};

/// `padding` holds (before, after) pairs, from the last dimension backwards. Negative amounts cut.
Tensor pad(const Tensor& x, const std::vector<int64_t>& padding, const PadOptions& options = {});

}  // namespace tessera
