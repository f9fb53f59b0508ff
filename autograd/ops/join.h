#pragma once

#include <vector>

#include "../tensor.h"

namespace tessera {

/// Concatenates tensors along `dim`. The result has their promoted dtype. An empty vector fits any shape.
Tensor cat(const std::vector<Tensor>& tensors, int64_t dim = 0);
Tensor stack(const std::vector<Tensor>& tensors, int64_t dim = 0);

enum class PadMode : uint8_t { constant, reflect, replicate, circular };

struct PadOptions {
  PadMode mode = PadMode::constant;
  Scalar value = 0;
};

/// Pads `x`. `padding` holds (before, after) pairs, starting from the last dimension. Negative amounts crop.
Tensor pad(const Tensor& x, const std::vector<int64_t>& padding, const PadOptions& options = {});

}  // namespace tessera
