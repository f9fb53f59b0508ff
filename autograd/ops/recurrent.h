#pragma once

#include <vector>

#include "autograd/tensor.h"
#include "core/ops/recurrence.h"

namespace tessera::detail {

/// In PyTorch's layout, for G gates and H hidden units.
struct RecurrentWeights {
  Tensor weight_ih;  ///< [G, input].
  Tensor weight_hh;  ///< [G, H].
  Tensor bias_ih;    ///< [G]. Both biases are defined, or neither is.
  Tensor bias_hh;
};

/// Runs one layer in one direction over x [T, N, input], with T above 0. `initial` holds h, and for an LSTM also c,
/// each [N, H]. Returns the same states after every step, each [T, N, H]. The caller has checked the shapes.
std::vector<Tensor> recurrent_layer(op::RecurrentCell cell, const Tensor& x, const std::vector<Tensor>& initial,
                                    const RecurrentWeights& weights);

}  // namespace tessera::detail
