#include "autograd/ops/bitwise.h"

#include "autograd/ops/in_place.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

Tensor on_bits(std::string_view op, Fn fn, const TensorOrScalar& a, const TensorOrScalar& b) {
  const Operands operands = prepare_operands(op, {&a, &b});
  if (is_floating_point(operands.dtype)) {
    fail("{}: an operand is {}; both must be integers or bool, so compare it or convert it with to()", op,
         operands.dtype);
  }
  return wrap(map(fn, {operands.a, operands.b}, operands.dtype, operands.dtype));
}

Tensor store_bits(std::string_view op, const Tensor& target, const Tensor& result) {
  if (target.dtype() == DType::boolean && result.dtype() != DType::boolean) {
    fail("{}: the result is {}, which a tensor of bool cannot hold; convert it with to() first", op, result.dtype());
  }
  return overwrite(op, target, result);
}

}  // namespace

Tensor bitwise_and(const TensorOrScalar& a, const TensorOrScalar& b) {
  return on_bits("bitwise_and", Fn::bitwise_and, a, b);
}

Tensor bitwise_or(const TensorOrScalar& a, const TensorOrScalar& b) {
  return on_bits("bitwise_or", Fn::bitwise_or, a, b);
}

Tensor bitwise_xor(const TensorOrScalar& a, const TensorOrScalar& b) {
  return on_bits("bitwise_xor", Fn::bitwise_xor, a, b);
}

Tensor bitwise_not(const Tensor& x) {
  const bool is_bool = array_of(x, "bitwise_not").dtype() == DType::boolean;
  return on_bits("bitwise_not", Fn::bitwise_xor, x, is_bool ? Scalar(true) : Scalar(-1));
}

Tensor bitwise_left_shift(const TensorOrScalar& a, const TensorOrScalar& count) {
  return on_bits("bitwise_left_shift", Fn::shift_left, a, count);
}

Tensor bitwise_right_shift(const TensorOrScalar& a, const TensorOrScalar& count) {
  return on_bits("bitwise_right_shift", Fn::shift_right, a, count);
}

Tensor operator&(const TensorOrScalar& a, const TensorOrScalar& b) { return bitwise_and(a, b); }
Tensor operator|(const TensorOrScalar& a, const TensorOrScalar& b) { return bitwise_or(a, b); }
Tensor operator^(const TensorOrScalar& a, const TensorOrScalar& b) { return bitwise_xor(a, b); }
Tensor operator~(const Tensor& x) { return bitwise_not(x); }

Tensor operator&=(const Tensor& target, const TensorOrScalar& other) {
  return store_bits("&=", target, target & other);
}
Tensor operator|=(const Tensor& target, const TensorOrScalar& other) {
  return store_bits("|=", target, target | other);
}
Tensor operator^=(const Tensor& target, const TensorOrScalar& other) {
  return store_bits("^=", target, target ^ other);
}

}  // namespace tessera
