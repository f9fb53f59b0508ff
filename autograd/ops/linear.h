#pragma once

#include <optional>

#include "../tensor.h"

namespace tessera {

/// Of floating vectors, matrices or batches of them; batch dimensions broadcast.
Tensor matmul(const Tensor& a, const Tensor& b);

/// x [..., in] times weight [out, in] transposed, plus bias [out].
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

/// Rows of weight [count, width] for indices of any shape. The row `padding_idx` gets no gradient.
Tensor embedding(const Tensor& indices, const Tensor& weight, std::optional<int64_t> padding_idx = {});

}  // namespace tessera
