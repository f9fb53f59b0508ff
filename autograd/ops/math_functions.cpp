#include "autograd/ops/math_functions.h"

#include <cmath>
#include <numbers>

#include "autograd/ops/creation.h"
#include "autograd/ops/in_place.h"
#include "autograd/ops/pointwise.h"

namespace tessera {

using namespace detail;

namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::ln10;
using std::numbers::ln2;
using std::numbers::pi;

/// A row of the elementwise table, with its derivative.
Tensor unary_row(Fn fn, const Tensor& x, DType dtype, UnaryFormula slope) {
  const auto value = [&](const Tensor& input) { return wrap(map(fn, {array_of(input)}, dtype, dtype)); };
  return with_slope(info(fn).name, x, value, std::move(slope));
}

Tensor real_row(Fn fn, const Tensor& x, UnaryFormula slope) {
  return unary_row(fn, x, real_result(info(fn).name, x), std::move(slope));
}

/// For functions whose results or slopes can leave the range of 16 bits.
Tensor wide_row(Fn fn, const Tensor& x, UnaryFormula slope) {
  return unary_row(fn, x, wide_under_autocast(real_result(info(fn).name, x)), std::move(slope));
}

Tensor binary_row(std::string_view op, Fn fn, const Promoted& x, BinaryFormula slope_a, BinaryFormula slope_b) {
  const auto value = [fn](const Tensor& a, const Tensor& b) { return wrap(map(fn, {array_of(a), array_of(b)})); };
  return with_slopes(op, x.a, x.b, value, std::move(slope_a), std::move(slope_b)).to(x.dtype);
}

Tensor flat_slope(const Tensor& a, const Tensor& /*b*/) { return zeros({}, a.options()); }

/// As a product, which does not cancel near 1.
Tensor one_minus_square(const Tensor& x) { return (1 - x) * (1 + x); }

/// The sum of (q + k)^-order over k from 0, for q > 0.
Tensor hurwitz_zeta(int order, const Tensor& q) {
  return with_slope(
      "zeta", q, [order](const Tensor& x) { return wrap(map(Fn::zeta, {order, array_of(x)})); },
      [order](const Tensor& x) { return -order * hurwitz_zeta(order + 1, x); });
}

/// The derivative of digamma. Negative values go through the reflection formula.
Tensor trigamma(const Tensor& x) {
  const Tensor reflected = x <= 0;
  const Tensor series = hurwitz_zeta(2, where(reflected, 1 - x, x));
  const Tensor angle = pi * where(reflected, x - round(x), 0.5);
  return where(reflected, square(pi / sin(angle)) - series, series);
}

/// x / (x^2 + y^2), and 0 at the origin.
Tensor over_squared_radius(const Tensor& x, const Tensor& y) {
  const Tensor squared = x * x + y * y;
  return x * (1 / where(squared == 0, HUGE_VAL, squared));
}

Promoted divisible(std::string_view op, const TensorOrScalar& a, const TensorOrScalar& b) {
  Promoted operands = promote(op, {&a, &b}, Domain::any);
  if (operands.dtype == DType::boolean) fail("{}: both operands are bool; convert one with to()", op);
  if (!is_floating_point(operands.dtype) && b.scalar() && b.scalar()->to<int64_t>() == 0) {
    fail("{}: cannot divide {} values by 0", op, operands.dtype);
  }
  return operands;
}

Promoted promote_three(std::string_view op, const TensorOrScalar& a, const TensorOrScalar& b, const TensorOrScalar& c) {
  return promote(op, {&a, &b, &c}, Domain::any);
}

Tensor unless_nan(const Promoted& x, const Tensor& result) {
  return where(isnan(x.b), x.a, where(isnan(x.a), x.b, result));
}

/// Backward needs an operand's values from before `target` is edited.
Tensor apart_from(const Tensor& target, const Tensor& operand) {
  return array_or_none(operand).storage() == array_or_none(target).storage() ? operand.clone() : operand;
}

Tensor store_sum(std::string_view op, const Tensor& target, const Tensor& sum) {
  if (is_floating_point(sum.dtype()) && !is_floating_point(target.dtype())) {
    fail("{}: the result is {}, which a tensor of {} cannot hold; convert it with to() first", op, sum.dtype(),
         target.dtype());
  }
  return overwrite(op, target, sum);
}

Tensor scaled_real(std::string_view op, const Tensor& x, double factor) { return x.to(real_result(op, x)) * factor; }

}  // namespace

Tensor tan(const Tensor& x) {
  return wide_row(Fn::tan, x, [](const Tensor& a) { return 1 + square(tan(a)); });
}

Tensor asin(const Tensor& x) {
  return wide_row(Fn::asin, x, [](const Tensor& a) { return rsqrt(one_minus_square(a)); });
}

Tensor acos(const Tensor& x) {
  return wide_row(Fn::acos, x, [](const Tensor& a) { return -rsqrt(one_minus_square(a)); });
}

Tensor atan(const Tensor& x) {
  return real_row(Fn::atan, x, [](const Tensor& a) { return 1 / (1 + square(a)); });
}

Tensor atan2(const TensorOrScalar& y, const TensorOrScalar& x) {
  return binary_row(
      "atan2", Fn::atan2, promote("atan2", {&y, &x}, Domain::real),
      [](const Tensor& a, const Tensor& b) { return over_squared_radius(b, a); },
      [](const Tensor& a, const Tensor& b) { return -over_squared_radius(a, b); });
}

Tensor hypot(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary_row(
      "hypot", Fn::hypot, promote("hypot", {&a, &b}, Domain::real),
      [](const Tensor& x, const Tensor& y) { return x / hypot(x, y); },
      [](const Tensor& x, const Tensor& y) { return y / hypot(x, y); });
}

Tensor deg2rad(const Tensor& x) { return scaled_real("deg2rad", x, pi / 180); }
Tensor rad2deg(const Tensor& x) { return scaled_real("rad2deg", x, 180 / pi); }

Tensor sinh(const Tensor& x) {
  return wide_row(Fn::sinh, x, [](const Tensor& a) { return cosh(a); });
}

Tensor cosh(const Tensor& x) {
  return wide_row(Fn::cosh, x, [](const Tensor& a) { return sinh(a); });
}

Tensor asinh(const Tensor& x) {
  return real_row(Fn::asinh, x, [](const Tensor& a) { return rsqrt(square(a) + 1); });
}

Tensor acosh(const Tensor& x) {
  return real_row(Fn::acosh, x, [](const Tensor& a) { return rsqrt(square(a) - 1); });
}

Tensor atanh(const Tensor& x) {
  return real_row(Fn::atanh, x, [](const Tensor& a) { return 1 / one_minus_square(a); });
}

Tensor exp2(const Tensor& x) {
  return wide_row(Fn::exp2, x, [](const Tensor& a) { return exp2(a) * ln2; });
}

Tensor log2(const Tensor& x) {
  return wide_row(Fn::log2, x, [](const Tensor& a) { return 1 / (a * ln2); });
}

Tensor log10(const Tensor& x) {
  return wide_row(Fn::log10, x, [](const Tensor& a) { return 1 / (a * ln10); });
}

Tensor logaddexp(const TensorOrScalar& a, const TensorOrScalar& b) {
  const Promoted operands = promote("logaddexp", {&a, &b}, Domain::real);
  // Two equal infinities have no difference.
  const auto value = [](const Tensor& x, const Tensor& y) {
    return maximum(x, y) + log1p(exp(where(x == y, 0, -abs(x - y))));
  };
  return with_slopes(
             "logaddexp", operands.a, operands.b, value,
             [](const Tensor& x, const Tensor& y) { return sigmoid(x - y); },
             [](const Tensor& x, const Tensor& y) { return sigmoid(y - x); })
      .to(operands.dtype);
}

Tensor logit(const Tensor& x, std::optional<double> eps) {
  return rounded_once("logit", x.to(real_result("logit", x)), [eps](const Tensor& wide) {
    const auto value = [eps](const Tensor& a) {
      const Tensor p = eps ? where(a < *eps, *eps, clamp(a, {}, 1 - *eps)) : a;
      return log(p / (1 - p));
    };
    return with_slope("logit", wide, value, [eps](const Tensor& a) {
      const double low = eps.value_or(0);
      const Tensor inside = logical_and(a >= low, a <= 1 - low);
      const Tensor p = where(inside, a, 0.5);
      return where(inside, 1 / (p * (1 - p)), eps ? 0 : std::nan(""));
    });
  });
}

Tensor erfc(const Tensor& x) {
  return real_row(Fn::erfc, x, [](const Tensor& a) { return -2 * inv_sqrtpi * exp(-square(a)); });
}

Tensor erfinv(const Tensor& x) {
  return wide_row(Fn::erfinv, x, [](const Tensor& a) { return exp(square(erfinv(a))) / (2 * inv_sqrtpi); });
}

Tensor lgamma(const Tensor& x) { return real_row(Fn::lgamma, x, digamma); }
Tensor digamma(const Tensor& x) { return real_row(Fn::digamma, x, trigamma); }

Tensor copysign(const TensorOrScalar& magnitude, const TensorOrScalar& sign) {
  return binary_row(
      "copysign", Fn::copysign, promote("copysign", {&magnitude, &sign}, Domain::real),
      [](const Tensor& a, const Tensor& b) { return tessera::sign(a) * copysign(1, b); }, flat_slope);
}

Tensor trunc(const Tensor& x) {
  const DType dtype = array_of(x, "trunc").dtype();
  if (dtype == DType::boolean) fail("trunc: the tensor is bool; convert it with to()");
  if (!is_floating_point(dtype)) return x.clone();
  return unary_row(Fn::trunc, x, dtype, [](const Tensor& a) { return zeros({}, a.options()); });
}

Tensor frac(const Tensor& x) {
  floating_array("frac", x);
  return x - trunc(x.detach());
}

Tensor round(const Tensor& x, int64_t decimals) {
  if (decimals == 0) return round(x);
  const double scale = std::pow(10.0, std::abs(static_cast<double>(decimals)));
  return rounded_once(
      "round", x, [&](const Tensor& a) { return decimals > 0 ? round(a * scale) / scale : round(a / scale) * scale; });
}

Tensor div(const TensorOrScalar& a, const TensorOrScalar& b, RoundingMode rounding_mode) {
  if (rounding_mode == RoundingMode::floor) return floor_divide(a, b);
  return binary_row("div", Fn::trunc_divide, divisible("div", a, b), flat_slope, flat_slope);
}

Tensor fmod(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary_row(
      "fmod", Fn::fmod, divisible("fmod", a, b), [](const Tensor& x, const Tensor&) { return ones({}, x.options()); },
      [](const Tensor& x, const Tensor& y) { return -div(x, y, RoundingMode::trunc); });
}

Tensor fmax(const TensorOrScalar& a, const TensorOrScalar& b) {
  const Promoted x = promote("fmax", {&a, &b}, Domain::any);
  return unless_nan(x, maximum(x.a, x.b)).to(x.dtype);
}

Tensor fmin(const TensorOrScalar& a, const TensorOrScalar& b) {
  const Promoted x = promote("fmin", {&a, &b}, Domain::any);
  return unless_nan(x, minimum(x.a, x.b)).to(x.dtype);
}

Tensor addcmul(const Tensor& x, const Tensor& a, const Tensor& b, Scalar value) {
  const auto [sum, first, second, dtype] = promote_three("addcmul", x, a, b);
  if (!is_floating_point(dtype) && value.dtype() == DType::f64) {
    fail("addcmul: the tensors are {}, so the value must be an integer, not {}", dtype, value.to<double>());
  }
  return (sum + (value.to<double>() == 1 ? first : first * value) * second).to(dtype);
}

Tensor addcdiv(const Tensor& x, const Tensor& a, const Tensor& b, Scalar value) {
  const auto [sum, dividend, divisor, dtype] = promote_three("addcdiv", x, a, b);
  if (!is_floating_point(promote_types(a.dtype(), b.dtype()))) {
    fail("addcdiv: the quotient is of {} and {}; one of them must be floating", a.dtype(), b.dtype());
  }
  return (sum + (value.to<double>() == 1 ? dividend : dividend * value) / divisor).to(dtype);
}

Tensor Tensor::addcmul_(const Tensor& a, const Tensor& b, Scalar value) const {
  return store_sum("addcmul_", *this, addcmul(apart_from(*this, a), apart_from(*this, b), value));
}

Tensor Tensor::addcdiv_(const Tensor& a, const Tensor& b, Scalar value) const {
  return store_sum("addcdiv_", *this, addcdiv(apart_from(*this, a), apart_from(*this, b), value));
}

Tensor Tensor::lerp_(const Tensor& end, const Tensor& weight) const {
  return store_sum("lerp_", *this, lerp(end, apart_from(*this, weight)));
}

Tensor lerp(const Tensor& start, const Tensor& end, const Tensor& weight) {
  floating_array("lerp", start);
  const auto [from, to, share, dtype] = promote_three("lerp", start, end, weight);
  // Starting from the nearer end makes the result exact at both.
  const Tensor near_start = share < 0.5;
  return (where(near_start, from, to) + where(near_start, share, share - 1) * (to - from)).to(dtype);
}

}  // namespace tessera
