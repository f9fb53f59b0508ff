#pragma once

#include "../../core/random.h"
#include "../tensor.h"

namespace tessera {

/// `tril` keeps the lower triangle of each matrix, and `triu` the upper. A positive `diagonal` is above the main one.
Tensor tril(const Tensor& x, int64_t diagonal = 0);
Tensor triu(const Tensor& x, int64_t diagonal = 0);

/// Draws i64 indices from each row of `weights` [C] or [N, C], which need not sum to 1. It synchronises with the
/// device, and throws if weights are negative or not finite, or if too few are non-zero.
Tensor multinomial(const Tensor& weights, int64_t num_samples, bool replacement = false,
                   Generator& generator = default_generator());

}  // namespace tessera
