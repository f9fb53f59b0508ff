#pragma once

#include <cstdint>

#include "../autograd/tensor.h"

// For a model that may run under context parallelism, where each rank holds a part of every sequence (see
// docs/context-parallelism.md). `dim` is the dimension of `x` that holds the tokens. Without context parallelism the
// rank's part is the whole sequence, so the same model runs on any layout.
namespace tessera::nn {

/// Returns the positions of x's tokens in the whole sequence, as i64 [x.size(dim)]. Use it in place of `arange`.
Tensor sequence_positions(const Tensor& x, int64_t dim = 1);

/// Returns the number of tokens in the whole sequence.
int64_t sequence_length(const Tensor& x, int64_t dim = 1);

/// Returns x for the whole sequence, as pooling or a mask needs it. It is a differentiable collective.
Tensor whole_sequence(const Tensor& x, int64_t dim = 1);

}  // namespace tessera::nn
