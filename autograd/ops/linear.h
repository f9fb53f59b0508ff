#pragma once

#include <optional>

#include "../tensor.h"

namespace tessera {

/// Multiplies floating-point vectors, matrices or batches of matrices. Batch dimensions broadcast.
Tensor matmul(const Tensor& a, const Tensor& b);

/// Computes x W^T + b, for x [..., in], `weight` [out, in] and `bias` [out]. A weight [in] gives [...].
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

/// Looks up rows of `weight` [count, width] for indices of any shape. The row `padding_idx` gets no gradient.
Tensor embedding(const Tensor& indices, const Tensor& weight, std::optional<int64_t> padding_idx = {});

}  // namespace tessera
