// Methods that stand for a free function or an operator. Inside a method, the function needs its namespace.

#include "autograd/ops/elementwise.h"
#include "autograd/ops/linear.h"
#include "autograd/ops/normalization.h"
#include "autograd/ops/selection.h"
#include "autograd/ops/special_values.h"

namespace tessera {

Tensor Tensor::mul(const TensorOrScalar& other) const { return *this * other; }
Tensor Tensor::div(const TensorOrScalar& other) const { return *this / other; }
Tensor Tensor::eq(const TensorOrScalar& other) const { return *this == other; }
Tensor Tensor::ne(const TensorOrScalar& other) const { return *this != other; }
Tensor Tensor::lt(const TensorOrScalar& other) const { return *this < other; }
Tensor Tensor::le(const TensorOrScalar& other) const { return *this <= other; }
Tensor Tensor::gt(const TensorOrScalar& other) const { return *this > other; }
Tensor Tensor::ge(const TensorOrScalar& other) const { return *this >= other; }
Tensor Tensor::neg() const { return -*this; }

Tensor Tensor::floor_divide(const TensorOrScalar& other) const { return tessera::floor_divide(*this, other); }
Tensor Tensor::remainder(const TensorOrScalar& other) const { return tessera::remainder(*this, other); }
Tensor Tensor::maximum(const TensorOrScalar& other) const { return tessera::maximum(*this, other); }
Tensor Tensor::minimum(const TensorOrScalar& other) const { return tessera::minimum(*this, other); }
Tensor Tensor::xlogy(const TensorOrScalar& other) const { return tessera::xlogy(*this, other); }
Tensor Tensor::logical_and(const Tensor& other) const { return tessera::logical_and(*this, other); }
Tensor Tensor::logical_or(const Tensor& other) const { return tessera::logical_or(*this, other); }
Tensor Tensor::matmul(const Tensor& other) const { return tessera::matmul(*this, other); }
Tensor Tensor::pow(const TensorOrScalar& exponent) const { return tessera::pow(*this, exponent); }
Tensor Tensor::lerp(const Tensor& end, double weight) const { return tessera::lerp(*this, end, weight); }
bool Tensor::equal(const Tensor& other) const { return tessera::equal(*this, other); }

bool Tensor::allclose(const Tensor& other, double rtol, double atol) const {
  return tessera::allclose(*this, other, rtol, atol);
}

Tensor Tensor::where(const Tensor& condition, const TensorOrScalar& other) const {
  return tessera::where(condition, *this, other);
}

Tensor Tensor::logical_not() const { return tessera::logical_not(*this); }
Tensor Tensor::isnan() const { return tessera::isnan(*this); }
Tensor Tensor::isinf() const { return tessera::isinf(*this); }
Tensor Tensor::isfinite() const { return tessera::isfinite(*this); }
Tensor Tensor::abs() const { return tessera::abs(*this); }
Tensor Tensor::sign() const { return tessera::sign(*this); }
Tensor Tensor::floor() const { return tessera::floor(*this); }
Tensor Tensor::ceil() const { return tessera::ceil(*this); }
Tensor Tensor::round() const { return tessera::round(*this); }
Tensor Tensor::square() const { return tessera::square(*this); }
Tensor Tensor::relu() const { return tessera::relu(*this); }
Tensor Tensor::reciprocal() const { return tessera::reciprocal(*this); }
Tensor Tensor::sqrt() const { return tessera::sqrt(*this); }
Tensor Tensor::rsqrt() const { return tessera::rsqrt(*this); }
Tensor Tensor::exp() const { return tessera::exp(*this); }
Tensor Tensor::expm1() const { return tessera::expm1(*this); }
Tensor Tensor::log() const { return tessera::log(*this); }
Tensor Tensor::log1p() const { return tessera::log1p(*this); }
Tensor Tensor::sin() const { return tessera::sin(*this); }
Tensor Tensor::cos() const { return tessera::cos(*this); }
Tensor Tensor::tanh() const { return tessera::tanh(*this); }
Tensor Tensor::erf() const { return tessera::erf(*this); }
Tensor Tensor::sigmoid() const { return tessera::sigmoid(*this); }

Tensor Tensor::softmax(int64_t dim) const { return tessera::softmax(*this, dim); }
Tensor Tensor::log_softmax(int64_t dim) const { return tessera::log_softmax(*this, dim); }
Tensor Tensor::tril(int64_t diagonal) const { return tessera::tril(*this, diagonal); }
Tensor Tensor::triu(int64_t diagonal) const { return tessera::triu(*this, diagonal); }

Tensor Tensor::multinomial(int64_t num_samples, bool replacement, Generator& generator) const {
  return tessera::multinomial(*this, num_samples, replacement, generator);
}

}  // namespace tessera
