// Methods that stand for a free function or an operator. Inside a method, the function needs its namespace.

#include "autograd/ops.h"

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

Tensor Tensor::tan() const { return tessera::tan(*this); }
Tensor Tensor::asin() const { return tessera::asin(*this); }
Tensor Tensor::acos() const { return tessera::acos(*this); }
Tensor Tensor::atan() const { return tessera::atan(*this); }
Tensor Tensor::sinh() const { return tessera::sinh(*this); }
Tensor Tensor::cosh() const { return tessera::cosh(*this); }
Tensor Tensor::asinh() const { return tessera::asinh(*this); }
Tensor Tensor::acosh() const { return tessera::acosh(*this); }
Tensor Tensor::atanh() const { return tessera::atanh(*this); }
Tensor Tensor::deg2rad() const { return tessera::deg2rad(*this); }
Tensor Tensor::rad2deg() const { return tessera::rad2deg(*this); }
Tensor Tensor::exp2() const { return tessera::exp2(*this); }
Tensor Tensor::log2() const { return tessera::log2(*this); }
Tensor Tensor::log10() const { return tessera::log10(*this); }
Tensor Tensor::erfc() const { return tessera::erfc(*this); }
Tensor Tensor::erfinv() const { return tessera::erfinv(*this); }
Tensor Tensor::lgamma() const { return tessera::lgamma(*this); }
Tensor Tensor::digamma() const { return tessera::digamma(*this); }
Tensor Tensor::trunc() const { return tessera::trunc(*this); }
Tensor Tensor::frac() const { return tessera::frac(*this); }
Tensor Tensor::signbit() const { return tessera::signbit(*this); }
Tensor Tensor::isposinf() const { return tessera::isposinf(*this); }
Tensor Tensor::isneginf() const { return tessera::isneginf(*this); }
Tensor Tensor::bitwise_not() const { return tessera::bitwise_not(*this); }
Tensor Tensor::logit(std::optional<double> eps) const { return tessera::logit(*this, eps); }
Tensor Tensor::round(int64_t decimals) const { return tessera::round(*this, decimals); }
Tensor Tensor::atan2(const TensorOrScalar& other) const { return tessera::atan2(*this, other); }
Tensor Tensor::hypot(const TensorOrScalar& other) const { return tessera::hypot(*this, other); }
Tensor Tensor::logaddexp(const TensorOrScalar& other) const { return tessera::logaddexp(*this, other); }
Tensor Tensor::copysign(const TensorOrScalar& other) const { return tessera::copysign(*this, other); }
Tensor Tensor::fmod(const TensorOrScalar& other) const { return tessera::fmod(*this, other); }
Tensor Tensor::fmax(const TensorOrScalar& other) const { return tessera::fmax(*this, other); }
Tensor Tensor::fmin(const TensorOrScalar& other) const { return tessera::fmin(*this, other); }
Tensor Tensor::bitwise_and(const TensorOrScalar& other) const { return tessera::bitwise_and(*this, other); }
Tensor Tensor::bitwise_or(const TensorOrScalar& other) const { return tessera::bitwise_or(*this, other); }
Tensor Tensor::bitwise_xor(const TensorOrScalar& other) const { return tessera::bitwise_xor(*this, other); }
Tensor Tensor::div(const TensorOrScalar& other, RoundingMode rounding_mode) const {
  return tessera::div(*this, other, rounding_mode);
}
Tensor Tensor::logical_xor(const Tensor& other) const { return tessera::logical_xor(*this, other); }
Tensor Tensor::lerp(const Tensor& end, const Tensor& weight) const { return tessera::lerp(*this, end, weight); }
Tensor Tensor::addcmul(const Tensor& a, const Tensor& b, Scalar value) const {
  return tessera::addcmul(*this, a, b, value);
}
Tensor Tensor::addcdiv(const Tensor& a, const Tensor& b, Scalar value) const {
  return tessera::addcdiv(*this, a, b, value);
}
Tensor Tensor::movedim(const Dims& source, const Dims& destination) const {
  return tessera::movedim(*this, source, destination);
}
Tensor Tensor::swapaxes(int64_t dim0, int64_t dim1) const { return tessera::swapaxes(*this, dim0, dim1); }
Tensor Tensor::broadcast_to(const Shape& shape) const { return tessera::broadcast_to(*this, shape); }
Tensor Tensor::take(const Tensor& index) const { return tessera::take(*this, index); }
Tensor Tensor::dot(const Tensor& other) const { return tessera::dot(*this, other); }
Tensor Tensor::trace() const { return tessera::trace(*this); }
Tensor Tensor::diag(int64_t diagonal) const { return tessera::diag(*this, diagonal); }
Tensor Tensor::count_nonzero(const Dims& dims) const { return tessera::count_nonzero(*this, dims); }
Tensor Tensor::nansum(const Dims& dims, bool keepdim) const { return tessera::nansum(*this, dims, keepdim); }
Tensor Tensor::nanmean(const Dims& dims, bool keepdim) const { return tessera::nanmean(*this, dims, keepdim); }

Tensor Tensor::new_empty(const Shape& shape) const { return empty(shape, options()); }
Tensor Tensor::new_full(const Shape& shape, Scalar value) const { return full(shape, value, options()); }

}  // namespace tessera
