#include <cmath>

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

Tensor test(std::string_view op, Fn fn, const TensorOrScalar& a, const TensorOrScalar& b) {
  Operands operands = prepare_operands(op, {&a, &b});
  if (is_low_precision(operands.dtype)) {
    // Both sides are rounded first, so that an f16 0.1 equals 0.1.
    const Device device = (a.scalar() ? operands.b : operands.a).array.device();
    for (Operand* operand : {&operands.a, &operands.b}) {
      Operand& value = *operand;
      value.array = value.array.defined() ? cast(value.array, operands.dtype)
                                          : full_array({}, value.constant, operands.dtype, device);
    }
  }
  return wrap(map(fn, {operands.a, operands.b}, DType::boolean, operands.dtype));
}

Tensor within_tolerance(std::string_view op, const Tensor& a, const Tensor& b, double rtol, double atol,
                        bool equal_nan) {
  const NoGradGuard no_grad;
  const DetectAnomalyGuard any_values(false);
  const Tensor same = test(op, equal_nan ? Fn::eq_or_both_nan : Fn::eq, a, b);
  const Tensor reference = b.to(DType::f64);
  const Tensor gap = abs(a.to(DType::f64) - reference);
  return logical_or(same, logical_and(isfinite(gap), gap <= atol + rtol * abs(reference)));
}

}  // namespace

Tensor operator==(const TensorOrScalar& a, const TensorOrScalar& b) { return test("eq", Fn::eq, a, b); }
Tensor operator!=(const TensorOrScalar& a, const TensorOrScalar& b) { return test("ne", Fn::ne, a, b); }
Tensor operator<(const TensorOrScalar& a, const TensorOrScalar& b) { return test("lt", Fn::lt, a, b); }
Tensor operator<=(const TensorOrScalar& a, const TensorOrScalar& b) { return test("le", Fn::le, a, b); }
Tensor operator>(const TensorOrScalar& a, const TensorOrScalar& b) { return test("gt", Fn::lt, b, a); }
Tensor operator>=(const TensorOrScalar& a, const TensorOrScalar& b) { return test("ge", Fn::le, b, a); }

Tensor logical_not(const Tensor& x) { return test("logical_not", Fn::eq, x, false); }
Tensor logical_and(const Tensor& a, const Tensor& b) { return test("logical_and", Fn::logical_and, a, b); }
Tensor logical_or(const Tensor& a, const Tensor& b) { return test("logical_or", Fn::logical_or, a, b); }

Tensor logical_xor(const Tensor& a, const Tensor& b) {
  return test("logical_xor", Fn::ne, test("logical_xor", Fn::ne, a, false), test("logical_xor", Fn::ne, b, false));
}

Tensor isnan(const Tensor& x) { return test("isnan", Fn::ne, x, x); }
Tensor isinf(const Tensor& x) { return wrap(map(Fn::is_inf, {array_of(x, "isinf")}, DType::boolean)); }
Tensor isposinf(const Tensor& x) { return test("isposinf", Fn::eq, x, HUGE_VAL); }
Tensor isneginf(const Tensor& x) { return test("isneginf", Fn::eq, x, -HUGE_VAL); }
Tensor isfinite(const Tensor& x) { return wrap(map(Fn::is_finite, {array_of(x, "isfinite")}, DType::boolean)); }

Tensor signbit(const Tensor& x) {
  impl_of(x, "signbit");
  return copysign(1, x.detach()) < 0;
}

Tensor isclose(const Tensor& a, const Tensor& b, double rtol, double atol, bool equal_nan) {
  if (!(rtol >= 0 && atol >= 0)) fail("isclose: rtol is {} and atol is {}; both must be 0 or more", rtol, atol);
  return within_tolerance("isclose", a, b, rtol, atol, equal_nan);
}

Tensor isin(const Tensor& elements, const Tensor& candidates) {
  const DType dtype = promote_types(array_of(elements, "isin").dtype(), array_of(candidates, "isin").dtype());
  require_same_device("isin", {elements, candidates});
  if (candidates.numel() == 0) return full(elements.shape(), false, {.device = elements.device()});
  const Tensor sorted = candidates.detach().to(dtype).flatten().sort().values;
  const Tensor values = elements.detach().to(dtype).flatten();
  // NaNs sort last, but would lead the bisection past the numbers before them.
  const Tensor ordered = is_floating_point(dtype) ? sorted.masked_fill(isnan(sorted), HUGE_VAL) : sorted;
  const Tensor nearest = minimum(searchsorted(ordered, values), sorted.numel() - 1);
  return (sorted.index_select(0, nearest) == values).view(elements.shape());
}

bool equal(const Tensor& a, const Tensor& b) {
  return array_of(a, "equal").shape() == array_of(b, "equal").shape() && test("equal", Fn::eq, a, b).all().item<bool>();
}

bool allclose(const Tensor& a, const Tensor& b, double rtol, double atol) {
  return within_tolerance("allclose", a, b, rtol, atol, false).all().item<bool>();
}

}  // namespace tessera
