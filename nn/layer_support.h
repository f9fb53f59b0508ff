#pragma once

#include <algorithm>
#include <cmath>

#include "core/errors/require.h"
#include "nn/init.h"

namespace tessera::detail {

/// PyTorch's default for Linear and Conv2d: weight and bias uniform within 1 / sqrt(fan in).
inline void init_affine(const Tensor& weight, const Tensor& bias) {
  const int64_t fan_in = weight.numel() / std::max<int64_t>(weight.size(0), 1);
  const double bound = fan_in > 0 ? 1 / std::sqrt(static_cast<double>(fan_in)) : 0;
  nn::init::uniform_(weight, -bound, bound);
  if (bias.defined()) nn::init::uniform_(bias, -bound, bound);
}

}  // namespace tessera::detail
