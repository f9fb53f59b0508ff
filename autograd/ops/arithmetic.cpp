#include <cmath>

#include "autograd/ops/support.h"
#include "core/dispatch/context.h"

namespace tessera {

using namespace detail;

namespace {

/// The gradient of one operand, given the result's.
struct Slope {
  Array (*of)(const Array& grad, const Operand& a, const Operand& b);
  bool uses_a = false;
  bool uses_b = false;
};

Array like_grad(const Array& grad, Fn fn, std::initializer_list<Operand> operands) {
  return map(fn, operands, grad.dtype(), grad.dtype());
}

constexpr Slope unit_slope{[](const Array& grad, const Operand&, const Operand&) { return grad; }};
constexpr Slope zero_slope{[](const Array& grad, const Operand&, const Operand&) {
  return full_array(grad.shape(), 0, grad.dtype(), grad.device());
}};

Tensor binary(std::string_view op, Fn fn, const Operands& operands, Slope for_a, Slope for_b) {
  const Operand& a = operands.a;
  const Operand& b = operands.b;
  Array out = map(fn, {a, b}, operands.dtype, operands.dtype);
  const bool tracks_a = tracks(operands.tensors[0]);
  const bool tracks_b = tracks(operands.tensors[1]);
  enum class Input : uint8_t { a, b };
  enum class Saved : uint8_t { a, b };
  return record(op, operands.tensors, std::move(out),
                {keep_if((tracks_a && for_a.uses_a) || (tracks_b && for_b.uses_a), a.array),
                 keep_if((tracks_a && for_a.uses_b) || (tracks_b && for_b.uses_b), b.array)},
                [for_a, for_b, constant_a = a.constant, constant_b = b.constant](Backward& pass) {
                  Operand first(constant_a);
                  Operand second(constant_b);
                  first.array = pass.saved(Saved::a);
                  second.array = pass.saved(Saved::b);
                  if (pass.needs(Input::a)) pass.set(Input::a, for_a.of(pass.grad(), first, second));
                  if (pass.needs(Input::b)) pass.set(Input::b, for_b.of(pass.grad(), first, second));
                });
}

Operands numeric_operands(std::string_view op, const TensorOrScalar& a, const TensorOrScalar& b) {
  Operands operands = prepare_operands(op, {&a, &b});
  if (operands.dtype == DType::boolean) fail("{}: both operands are bool; convert one with to()", op);
  return operands;
}

Operands division_operands(std::string_view op, const TensorOrScalar& a, const TensorOrScalar& b) {
  Operands operands = numeric_operands(op, a, b);
  if (!is_floating_point(operands.dtype) && b.scalar() && b.scalar()->to<int64_t>() == 0) {
    fail("{}: cannot divide {} values by 0", op, operands.dtype);
  }
  return operands;
}

// The larger operand gets the gradient, and equal ones share it.
constexpr Slope where_a_is_larger{[](const Array& grad, const Operand& a, const Operand& b) {
                                    return like_grad(grad, Fn::greater_grad, {grad, a, b});
                                  },
                                  true, true};
constexpr Slope where_b_is_larger{[](const Array& grad, const Operand& a, const Operand& b) {
                                    return like_grad(grad, Fn::greater_grad, {grad, b, a});
                                  },
                                  true, true};

}  // namespace

Tensor operator+(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary("add", Fn::add, prepare_operands("add", {&a, &b}), unit_slope, unit_slope);
}

Tensor operator-(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary("sub", Fn::sub, numeric_operands("sub", a, b), unit_slope,
                {[](const Array& grad, const Operand&, const Operand&) { return map(Fn::neg, {grad}); }});
}

Tensor operator*(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary(
      "mul", Fn::mul, prepare_operands("mul", {&a, &b}),
      {.of = [](const Array& grad, const Operand&, const Operand& y) { return like_grad(grad, Fn::mul, {grad, y}); },
       .uses_b = true},
      {.of = [](const Array& grad, const Operand& x, const Operand&) { return like_grad(grad, Fn::mul, {grad, x}); },
       .uses_a = true});
}

Tensor operator/(const TensorOrScalar& a, const TensorOrScalar& b) {
  Operands operands = prepare_operands("div", {&a, &b});
  if (!is_floating_point(operands.dtype)) operands.dtype = DType::f32;
  return binary(
      "div", Fn::div, operands,
      {.of = [](const Array& grad, const Operand&, const Operand& y) { return like_grad(grad, Fn::div, {grad, y}); },
       .uses_b = true},
      {[](const Array& grad, const Operand& x, const Operand& y) {
         return like_grad(grad, Fn::divisor_grad, {grad, x, y});
       },
       true, true});
}

Tensor floor_divide(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary("floor_divide", Fn::floor_divide, division_operands("floor_divide", a, b), zero_slope, zero_slope);
}

Tensor remainder(const TensorOrScalar& a, const TensorOrScalar& b) {
  const auto for_divisor = [](const Array& grad, const Operand& x, const Operand& y) {
    return map(Fn::neg, {like_grad(grad, Fn::mul, {grad, like_grad(grad, Fn::floor_divide, {x, y})})});
  };
  return binary("remainder", Fn::remainder, division_operands("remainder", a, b), unit_slope,
                {for_divisor, true, true});
}

Tensor pow(const TensorOrScalar& base, const TensorOrScalar& exponent) {
  Operands operands = prepare_operands("pow", {&base, &exponent});
  operands.dtype = wide_under_autocast(operands.dtype);
  const std::optional<Scalar>& power = exponent.scalar();
  if (power && power->to<double>() < 0 && !is_floating_point(operands.dtype)) {
    fail("pow: {} values cannot be raised to {}; convert them to a floating dtype", operands.dtype,
         power->to<int64_t>());
  }
  if (power && power->to<double>() == 2 && !base.scalar()) {
    // The commonest power is a product, which is many times faster than the general function.
    const Array& x = operands.a.array;
    return record("pow", {base.tensor()}, map(Fn::mul, {x, x}, operands.dtype, operands.dtype), {x},
                  [](Backward& pass) {
                    pass.set(like_grad(pass.grad(), Fn::scaled_difference, {pass.grad(), pass.saved(), 0, 2}));
                  });
  }
  return binary("pow", Fn::pow, operands,
                {[](const Array& grad, const Operand& x, const Operand& y) {
                   return like_grad(grad, Fn::pow_base_grad, {grad, x, y});
                 },
                 true, true},
                {[](const Array& grad, const Operand& x, const Operand& y) {
                   return like_grad(grad, Fn::pow_exponent_grad, {grad, x, y});
                 },
                 true, true});
}

Tensor maximum(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary("maximum", Fn::maximum, prepare_operands("maximum", {&a, &b}), where_a_is_larger, where_b_is_larger);
}

Tensor minimum(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary("minimum", Fn::minimum, prepare_operands("minimum", {&a, &b}), where_b_is_larger, where_a_is_larger);
}

Tensor clamp(const Tensor& x, std::optional<Scalar> min, std::optional<Scalar> max) {
  if (!min && !max) fail("clamp: neither a minimum nor a maximum was given");
  const TensorOrScalar input(x);
  const TensorOrScalar one_bound(min ? *min : *max);
  const TensorOrScalar other_bound(max ? *max : *min);
  const DType dtype = prepare_operands("clamp", {&input, &one_bound, &other_bound}).dtype;
  check_clamp_bounds("clamp", dtype, min, max);
  const Scalar low = min.value_or(is_floating_point(dtype) ? Scalar(-HUGE_VAL) : Scalar(INT64_MIN));
  const Scalar high = max.value_or(is_floating_point(dtype) ? Scalar(HUGE_VAL) : Scalar(INT64_MAX));
  return record("clamp", {x}, map(Fn::clamp, {array_of(x), low, high}, dtype, dtype), {array_of(x)},
                [low, high](Backward& pass) { pass.set(map(Fn::clamp_grad, {pass.grad(), pass.saved(), low, high})); });
}

Tensor lerp(const Tensor& start, const Tensor& end, double weight) {
  floating_array("lerp", start);
  const TensorOrScalar from(start);
  const TensorOrScalar to(end);
  const Operands operands = prepare_operands("lerp", {&from, &to});
  Array out = map(Fn::lerp, {operands.a, operands.b, weight}, operands.dtype, operands.dtype);
  enum class Input : uint8_t { start, end };
  return record("lerp", operands.tensors, std::move(out), {}, [weight](Backward& pass) {
    if (pass.needs(Input::start)) pass.set(Input::start, map(Fn::mul, {pass.grad(), 1 - weight}));
    if (pass.needs(Input::end)) pass.set(Input::end, map(Fn::mul, {pass.grad(), weight}));
  });
}

Tensor where(const Tensor& condition, const TensorOrScalar& a, const TensorOrScalar& b) {
  if (array_of(condition, "where").dtype() != DType::boolean) {
    fail("where: the condition is {}; it must be bool", condition.dtype());
  }
  const TensorOrScalar chooser(condition);
  const Operands operands = prepare_operands("where", {&chooser, &a, &b}, 1);

  Array out = map(Fn::where, {operands.a, operands.b, operands.c}, operands.dtype, operands.dtype);
  // Masking with an infinity is no anomaly.
  const bool masks = std::isinf(operands.b.constant.to<double>()) || std::isinf(operands.c.constant.to<double>());
  const ScopedValue checking(context().detect_anomalies, context().detect_anomalies && !masks);
  enum class Input : uint8_t { condition, a, b };
  return record("where", operands.tensors, std::move(out), {operands.a.array}, [](Backward& pass) {
    if (pass.needs(Input::a)) pass.set(Input::a, map(Fn::where, {pass.saved(), pass.grad(), 0}));
    if (pass.needs(Input::b)) pass.set(Input::b, map(Fn::where, {pass.saved(), 0, pass.grad()}));
  });
}

}  // namespace tessera
