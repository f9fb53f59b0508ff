#include "autograd/ops/support.h"

#include <algorithm>
#include <array>

#include "core/dispatch/context.h"

namespace tessera::detail {
namespace {

/// A lower-priority operand changes the dtype only when it is of a higher kind: bool, then integer, then floating.
std::optional<DType> combine_by_priority(std::optional<DType> higher, std::optional<DType> lower) {
  if (!higher || !lower) return higher ? higher : lower;
  if (is_floating_point(*higher)) return higher;
  return *higher == DType::boolean || is_floating_point(*lower) ? promote_types(*higher, *lower) : *higher;
}

}  // namespace

const Array& floating_array(std::string_view op, const Tensor& tensor) {
  const Array& array = array_of(tensor, op);
  if (!is_floating_point(array.dtype())) {
    fail("{}: the {} tensor is {}; it must be floating, so convert it with to()", op, array.shape(), array.dtype());
  }
  return array;
}

Array index_array(std::string_view op, const Tensor& tensor) {
  const Array& array = array_of(tensor, op);
  if (array.dtype() != DType::i64 && array.dtype() != DType::i32) {
    fail("{}: the indices are {}; they must be i64 or i32", op, array.dtype());
  }
  return cast(array, DType::i64);
}

int existing_dim(std::string_view op, int64_t dim, const Tensor& tensor) {
  const Shape& shape = array_of(tensor, op).shape();
  if (shape.empty()) fail("{}: the tensor is a scalar, with no dimension {}", op, dim);
  return wrap_dim(op, dim, shape);
}

std::vector<int64_t> distinct_dims(std::string_view op, const Dims& dims, const Tensor& tensor) {
  dim_mask(op, dims, array_of(tensor, op).shape());
  std::vector<int64_t> wrapped;
  for (const int64_t dim : dims) wrapped.push_back(existing_dim(op, dim, tensor));
  return wrapped;
}

void require_same_device(std::string_view op, std::initializer_list<Tensor> tensors) {
  std::optional<Device> first;
  for (const Tensor& tensor : tensors) {
    if (!tensor.defined()) continue;
    if (first && *first != tensor.device()) {
      fail("{}: the tensors are on {} and {}; move them to one device with to()", op, *first, tensor.device());
    }
    first = tensor.device();
  }
}

DType product_type(std::string_view op, std::initializer_list<Tensor> tensors) {
  require_same_device(op, tensors);
  const std::optional<DType> autocast = context().autocast;
  const auto type_of = [&](const Tensor& tensor) {
    const DType dtype = floating_array(op, tensor).dtype();
    return dtype == DType::f64 ? dtype : autocast.value_or(dtype);
  };
  const Tensor& first = *tensors.begin();
  const DType dtype = type_of(first);
  for (const Tensor& tensor : tensors) {
    if (tensor.defined() && type_of(tensor) != dtype) {
      fail(
          "{}: the tensors are {} and {}; convert them to one dtype with to(), or mix 16 and 32 bits under an "
          "AutocastGuard",
          op, first.dtype(), tensor.dtype());
    }
  }
  return dtype;
}

DType wide_under_autocast(DType dtype) { return is_low_precision(dtype) && context().autocast ? DType::f32 : dtype; }

Operands prepare_operands(std::string_view op, std::initializer_list<const TensorOrScalar*> arguments, size_t untyped) {
  Operands operands;
  operands.tensors.reserve(arguments.size());
  const std::array values{&operands.a, &operands.b, &operands.c};
  std::array<std::optional<DType>, 3> by_priority;  // Tensors with dimensions, scalar tensors, numbers.
  Shape shape;
  Tensor placed;
  for (const TensorOrScalar* argument : arguments) {
    const Tensor& tensor = operands.tensors.emplace_back(argument->tensor());
    const std::optional<Scalar>& number = argument->scalar();
    Operand& value = *values.at(operands.tensors.size() - 1);
    value = number ? Operand(*number) : Operand(array_of(tensor, op));
    size_t priority = 2;
    DType dtype = value.constant.dtype() == DType::f64 ? DType::f32 : value.constant.dtype();
    if (!number) {
      priority = value.array.rank() == 0 ? 1 : 0;
      dtype = value.array.dtype();
      shape = broadcast_shapes(op, shape, value.array.shape());
      if (priority == 0 || !value.array.device().is_cpu()) {
        require_same_device(op, {placed, tensor});
        placed = tensor;
      }
    }
    std::optional<DType>& promoted = by_priority.at(priority);
    if (operands.tensors.size() > untyped) promoted = promote_types(promoted.value_or(dtype), dtype);
  }
  if (placed.defined()) {
    for (Operand* value : values) value->array = to_device(value->array, placed.device());
  }
  operands.dtype = combine_by_priority(by_priority[0], combine_by_priority(by_priority[1], by_priority[2])).value();
  return operands;
}

void check_clamp_bounds(std::string_view op, DType dtype, std::optional<Scalar> min, std::optional<Scalar> max) {
  if (is_floating_point(dtype)) return;
  const auto whole = [](std::optional<Scalar> bound) {
    return bound && bound->dtype() == DType::i64 ? bound->to<int64_t>() : 0;
  };
  for (const int64_t bound : {std::max<int64_t>(whole(min), 0), std::min<int64_t>(whole(max), 0)}) {
    if (!holds_integer(dtype, bound))
      fail("{}: {} cannot hold the bound {}; convert the tensor with to()", op, dtype, bound);
  }
}

Shape batch_of(const Tensor& matrices) {
  const Shape shape = matrices.shape();
  return {shape.begin(), shape.end() - 2};
}

Shape with_matrix(Shape batch, int64_t rows, int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

Array rows_along(const Array& x, int dim) {
  const Array moved = contiguous(x.transpose(dim, x.rank() - 1));
  return reshape(moved, {with_erased(x.shape(), dim).numel(), x.size(dim)});
}

Array from_rows(const Array& rows, const Shape& shape, int dim) {
  Shape moved = shape;
  std::swap(moved[dim], moved.back());
  return reshape(rows, moved).transpose(dim, shape.size() - 1);
}

}  // namespace tessera::detail
