#pragma once

#include "autograd/ops/loss.h"
#include "autograd/ops/support.h"

// What the losses' sources share.
namespace tessera::detail {

inline Tensor reduced(const Tensor& losses, Reduction reduction) {
  if (reduction == Reduction::none) return losses;
  return reduction == Reduction::mean ? losses.mean() : losses.sum();
}

/// Checks the arguments of a loss that broadcasts, and gives the type to compute it in. The first must be floating, and
/// all but scalars need equally many dimensions.
inline DType broadcast_loss_type(std::string_view op, std::initializer_list<Tensor> arguments) {
  DType dtype = floating_array(op, *arguments.begin()).dtype();
  Shape shape;
  for (const Tensor& argument : arguments) {
    const Array& array = array_of(argument, op);
    if (!shape.empty() && array.rank() != 0 && array.rank() != shape.size()) {
      fail("{}: shapes {} and {} must have equally many dimensions; reshape one of them", op, shape, array.shape());
    }
    shape = broadcast_shapes(op, shape, array.shape());
    dtype = promote_types(dtype, array.dtype());
  }
  require_same_device(op, arguments);
  return compute_type(dtype);
}

/// `terms` times an optional `weight`, which must broadcast to them.
inline Tensor weighted_terms(std::string_view op, const Tensor& terms, const Tensor& weight) {
  if (!weight.defined()) return terms;
  require_same_device(op, {terms, weight});
  if (!broadcasts_to(weight.shape(), terms.shape())) {
    fail("{}: weight {} does not broadcast to the input's shape {}", op, weight.shape(), terms.shape());
  }
  return terms * weight.to(terms.dtype());
}

}  // namespace tessera::detail
