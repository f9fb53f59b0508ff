#pragma once

#include "autograd/engine/tensor_impl.h"

// The history that a backward pass with `create_graph` leaves in a gradient.
namespace tessera::detail {

/// Gives the sink's gradient the history of `sum`, which has the same values.
void keep_gradient_history(GradientSink& sink, const Tensor& sum);

/// What `Tensor::grad` returns. A gradient that has changed since it got its history throws when it is differentiated.
Tensor exposed_gradient(GradientSink& sink);

}  // namespace tessera::detail
