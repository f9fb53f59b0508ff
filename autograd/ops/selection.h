#pragma once

#include "../../core/random.h"
#include "../tensor.h"

namespace tessera {

/// Zeroes the elements of each matrix above, or below, a diagonal; positive ones lie above the main one.
Tensor tril(const Tensor& x, int64_t diagonal = 0);
Tensor triu(const Tensor& x, int64_t diagonal = 0);

/// Draws i64 indices from each row of [C] or [N, C] weights, which need not add up to 1. It waits for the device, to
/// refuse weights that are negative, not finite or too often zero.
Tensor multinomial(const Tensor& weights, int64_t num_samples, bool replacement = false,
                   Generator& generator = default_generator());

}  // namespace tessera
