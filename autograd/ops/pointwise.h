#pragma once

#include <functional>
#include <string_view>

#include "autograd/ops/support.h"

// Building blocks for elementwise functions whose gradients are written with tensors, and so can be differentiated
// again.
namespace tessera::detail {

/// Operands on one device, in the compute type of `dtype`. A number has become a scalar tensor.
struct Promoted {
  Tensor a, b, c;
  DType dtype;  ///< Of the result.
};
/// Applies PyTorch's promotion rules. For the domain `real`, integers give f32.
Promoted promote(std::string_view op, std::initializer_list<const TensorOrScalar*> arguments, Domain domain);

/// The dtype of a real function of `x`: its own, or f32 for integers.
DType real_result(std::string_view op, const Tensor& x);

/// Applies `compose` to the floating tensor `x` in f32 or wider, and rounds once at the end.
template <class Compose>
Tensor rounded_once(std::string_view op, const Tensor& x, const Compose& compose) {
  const DType dtype = floating_array(op, x).dtype();
  return compose(x.to(compute_type(dtype))).to(dtype);
}

using UnaryFormula = std::function<Tensor(const Tensor& x)>;
using BinaryFormula = std::function<Tensor(const Tensor& a, const Tensor& b)>;

/// Returns value(x), whose derivative is slope(x). Only `x` is saved, and `slope` gets it in its compute type.
Tensor with_slope(std::string_view op, const Tensor& x, const UnaryFormula& value, UnaryFormula slope);
/// The same for two operands, which are broadcast first.
Tensor with_slopes(std::string_view op, const Tensor& a, const Tensor& b, const BinaryFormula& value,
                   BinaryFormula slope_a, BinaryFormula slope_b);

}  // namespace tessera::detail
