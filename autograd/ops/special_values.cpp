// Elementwise operations that are composed because they treat some values or arguments apart.

#include "autograd/ops/special_values.h"

#include <cmath>

#include "autograd/ops/creation.h"
#include "autograd/ops/in_place.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

double largest_finite(DType dtype) {
  const int digits = dtype_trait<&DTypeTraits::digits>(dtype);
  const auto exponent_bits = static_cast<unsigned>(dtype_trait<&DTypeTraits::exponent_bits>(dtype));
  return std::ldexp(1 - std::ldexp(1.0, -digits), static_cast<int>(1U << (exponent_bits - 1)));
}

/// The operands' common dtype, and the device of the result.
TensorOptions common_options(std::string_view op, const TensorOrScalar& a, const TensorOrScalar& b) {
  const Operands operands = prepare_operands(op, {&a, &b});
  if (a.scalar() && b.scalar()) fail("{}: at least one operand must be a tensor", op);
  return {.dtype = operands.dtype, .device = (a.scalar() ? operands.b : operands.a).array.device()};
}

Tensor converted(const TensorOrScalar& value, const TensorOptions& options) {
  return value.scalar() ? full({}, *value.scalar(), options) : value.tensor().to(options.device, *options.dtype);
}

/// a + sign * alpha * b, rounded once.
Tensor with_multiple(std::string_view op, const Tensor& a, const TensorOrScalar& b, Scalar alpha, int sign) {
  TensorOptions options = common_options(op, a, b);
  const DType dtype = *options.dtype;
  if (alpha.dtype() == DType::f64 && !is_floating_point(dtype)) {
    fail("{}: alpha is {}, but the operands are {}; pass an integer", op, alpha.to<double>(), dtype);
  }
  options.dtype = compute_type(dtype);
  return (converted(a, options) + converted(b, options) * (converted(alpha, options) * sign)).to(dtype);
}

/// The values of `clamped`, with PyTorch's gradients where the bounds are equal or an operand is NaN.
Tensor with_clamp_corners(const Tensor& clamped, const Tensor& x, const TensorOrScalar& min,
                          const TensorOrScalar& max) {
  const Tensor below = x < min;
  const Tensor above = x > max;
  const Tensor unshared = where(below, min, where(above, max, x));
  const Tensor at_nan = clamped.detach() + where(logical_or(below, above), 0, x) + where(min > max, max, 0);
  return where(isnan(clamped), at_nan, where(min == max, unshared, clamped));
}

}  // namespace

Tensor xlogy(const TensorOrScalar& a, const TensorOrScalar& b) {
  TensorOptions options = common_options("xlogy", a, b);
  const DType dtype = is_floating_point(*options.dtype) ? *options.dtype : DType::f32;
  options.dtype = compute_type(dtype);
  const Tensor factor = converted(a, options);
  const Tensor argument = converted(b, options);
  // The logarithm never sees the values that are set aside, since their slopes would turn a zero gradient into NaN.
  const Tensor set_aside = logical_and(factor == 0, logical_or(argument <= 0, isinf(argument)));
  return (factor * log(where(set_aside, 1, argument))).to(wide_under_autocast(dtype));
}

Tensor Tensor::nan_to_num(double nan, std::optional<double> posinf, std::optional<double> neginf) const {
  if (!is_floating_point(array_of(*this, "nan_to_num").dtype())) return clone();
  const double largest = largest_finite(dtype());
  return masked_fill(isnan(), nan)
      .masked_fill(eq(HUGE_VAL), posinf.value_or(largest))
      .masked_fill(eq(-HUGE_VAL), neginf.value_or(-largest));
}

Tensor Tensor::add(const TensorOrScalar& other, Scalar alpha) const {
  return alpha.to<double>() == 1 ? *this + other : with_multiple("add", *this, other, alpha, 1);
}

Tensor Tensor::sub(const TensorOrScalar& other, Scalar alpha) const {
  return alpha.to<double>() == 1 ? *this - other : with_multiple("sub", *this, other, alpha, -1);
}

Tensor Tensor::clamp(const std::optional<TensorOrScalar>& min, const std::optional<TensorOrScalar>& max) const {
  if ((!min || min->scalar()) && (!max || max->scalar())) {
    return tessera::clamp(*this, min ? min->scalar() : std::nullopt, max ? max->scalar() : std::nullopt);
  }
  const TensorOrScalar input(*this);
  const DType result = prepare_operands("clamp", {&input, min ? &*min : &*max, max ? &*max : &*min}).dtype;
  const Tensor raised = min ? to(result).maximum(*min) : to(result);
  const Tensor clamped = (max ? raised.minimum(*max) : raised).to(result);
  return min && max && tracks(clamped) ? with_clamp_corners(clamped, *this, *min, *max).to(result) : clamped;
}

Tensor Tensor::clamp(const std::optional<TensorOrScalar>& min) const { return clamp(min, std::nullopt); }
Tensor Tensor::clamp_min(const TensorOrScalar& min) const { return clamp(min, std::nullopt); }
Tensor Tensor::clamp_max(const TensorOrScalar& max) const { return clamp(std::nullopt, max); }

Tensor Tensor::clamp_between_(const std::optional<TensorOrScalar>& min,
                              const std::optional<TensorOrScalar>& max) const {
  impl_of(*this, "clamp_");
  // Backward needs the values from before the edit.
  const Tensor result = clone().clamp(min, max);
  if (dtype_trait<&DTypeTraits::category>(result.dtype()) > dtype_trait<&DTypeTraits::category>(dtype())) {
    fail("clamp_: the result is {}, which a tensor of {} cannot hold; convert it with to() first", result.dtype(),
         dtype());
  }
  return overwrite("clamp_", *this, result);
}

}  // namespace tessera
