#pragma once

#include <functional>
#include <string>
#include <vector>

#include "autograd/engine/tensor_impl.h"

// The pieces from which a pass with `create_graph` builds the history of its gradients.
namespace tessera::detail {

/// A tensor that holds `value`, and whose gradient goes along `edge`. An undefined array gives an undefined tensor.
Tensor with_history(const Array& value, Edge edge);

/// `value`, which depends on `sources` in an unknown way. Differentiating it throws "`what` cannot be differentiated
/// twice", and the `reason`.
Tensor not_differentiable(const Array& value, const std::vector<Edge>& sources, std::string what, std::string reason);

/// `value`, with a slope of zero in `x`. The gradient of a piecewise linear function then has a derivative, as in
/// PyTorch, and `x` does not count as unused.
Tensor flat_in(const Tensor& value, const Tensor& x);

/// A linear function of an array.
using LinearMap = std::function<Array(const Array&)>;
/// `apply(x)`, to any order of derivative. `adjoint` is its transpose. Neither may capture an array.
Tensor apply_linear(const std::string& name, const Tensor& x, const LinearMap& apply, const LinearMap& adjoint);

/// Undoes a broadcast from `shape` by summing, in the compute type.
Tensor sum_to_shape(const Tensor& x, const Shape& shape);

/// Adds `grad` to the tensor's gradient, and keeps the history of the sum.
void accumulate_with_history(TensorImpl& tensor, const Tensor& grad);

}  // namespace tessera::detail
