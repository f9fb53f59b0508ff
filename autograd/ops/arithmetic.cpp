#include <cmath>

#include "autograd/ops/creation.h"
#include "autograd/ops/support.h"
#include "core/dispatch/context.h"

namespace tessera {

using namespace detail;

namespace {

/// The gradient of one operand, given the result's: on arrays, and in a form that can be differentiated again.
struct Slope {
  Array (*of)(const Array& grad, const Operand& a, const Operand& b);
  Tensor (*composed)(const Tensor& grad, const Tensor& a, const Tensor& b);
  bool uses_a = false;
  bool uses_b = false;
};

Array like_grad(const Array& grad, Fn fn, std::initializer_list<Operand> operands) {
  return map(fn, operands, grad.dtype(), grad.dtype());
}

constexpr Slope unit_slope{.of = [](const Array& grad, const Operand&, const Operand&) { return grad; },
                           .composed = [](const Tensor& grad, const Tensor&, const Tensor&) { return grad; }};

constexpr Slope negative_slope{
    .of = [](const Array& grad, const Operand&, const Operand&) { return map(Fn::neg, {grad}); },
    .composed = [](const Tensor& grad, const Tensor&, const Tensor&) { return -grad; }};

constexpr Slope zero_slope{
    .of = [](const Array& grad, const Operand&,
             const Operand&) { return full_array(grad.shape(), 0, grad.dtype(), grad.device()); },
    .composed = [](const Tensor& grad, const Tensor&, const Tensor&) { return zeros_like(grad); }};

constexpr Slope times_a{
    .of = [](const Array& grad, const Operand& a, const Operand&) { return like_grad(grad, Fn::mul, {grad, a}); },
    .composed = [](const Tensor& grad, const Tensor& a, const Tensor&) { return grad * a; },
    .uses_a = true};

constexpr Slope times_b{
    .of = [](const Array& grad, const Operand&, const Operand& b) { return like_grad(grad, Fn::mul, {grad, b}); },
    .composed = [](const Tensor& grad, const Tensor&, const Tensor& b) { return grad * b; },
    .uses_b = true};

constexpr Slope dividend_slope{
    .of = [](const Array& grad, const Operand&, const Operand& b) { return like_grad(grad, Fn::div, {grad, b}); },
    .composed = [](const Tensor& grad, const Tensor&, const Tensor& b) { return grad / b; },
    .uses_b = true};

constexpr Slope divisor_slope{
    .of = [](const Array& grad, const Operand& a,
             const Operand& b) { return like_grad(grad, Fn::divisor_grad, {grad, a, b}); },
    .composed = [](const Tensor& grad, const Tensor& a, const Tensor& b) { return -grad * (a / b) / b; },
    .uses_a = true,
    .uses_b = true};

constexpr Slope modulus_slope{
    .of =
        [](const Array& grad, const Operand& a, const Operand& b) {
          return map(Fn::neg, {like_grad(grad, Fn::mul, {grad, like_grad(grad, Fn::floor_divide, {a, b})})});
        },
    .composed = [](const Tensor& grad, const Tensor& a, const Tensor& b) { return -grad * floor_divide(a, b); },
    .uses_a = true,
    .uses_b = true};

// Where the base is 0, the composed forms change an operand. Masking the result would leave 0 * inf in their gradients.
constexpr Slope base_slope{
    .of = [](const Array& grad, const Operand& a,
             const Operand& b) { return like_grad(grad, Fn::pow_base_grad, {grad, a, b}); },
    .composed = [](const Tensor& grad, const Tensor& a,
                   const Tensor& b) { return grad * b * pow(a, where(logical_and(a == 0, b == 0), 0, b - 1)); },
    .uses_a = true,
    .uses_b = true};

constexpr Slope exponent_slope{
    .of = [](const Array& grad, const Operand& a,
             const Operand& b) { return like_grad(grad, Fn::pow_exponent_grad, {grad, a, b}); },
    .composed = [](const Tensor& grad, const Tensor& a,
                   const Tensor& b) { return grad * pow(a, b) * log(where(logical_and(a == 0, b >= 0), 1, a)); },
    .uses_a = true,
    .uses_b = true};

/// The larger operand gets the gradient, and equal ones share it.
Tensor share_of_larger(const Tensor& grad, const Tensor& own, const Tensor& other) {
  return where(own == other, grad / 2, where(own < other, 0, grad));
}

constexpr Slope where_a_is_larger{
    .of = [](const Array& grad, const Operand& a,
             const Operand& b) { return like_grad(grad, Fn::greater_grad, {grad, a, b}); },
    .composed = share_of_larger,
    .uses_a = true,
    .uses_b = true};

constexpr Slope where_b_is_larger{
    .of = [](const Array& grad, const Operand& a,
             const Operand& b) { return like_grad(grad, Fn::greater_grad, {grad, b, a}); },
    .composed = [](const Tensor& grad, const Tensor& a, const Tensor& b) { return share_of_larger(grad, b, a); },
    .uses_a = true,
    .uses_b = true};

enum class Side : uint8_t { a, b };

/// An operand for a composed slope, in the type that the kernels compute in.
Tensor operand_tensor(const Backward& pass, Side side, const Operand& operand) {
  const TensorOptions wide{.dtype = compute_type(pass.grad().dtype()), .device = pass.grad().device()};
  return operand.array.defined() ? pass.input(side, operand.array).to(*wide.dtype) : full({}, operand.constant, wide);
}

void set_slope(Backward& pass, Side side, const Slope& slope, const Operand& a, const Operand& b) {
  if (!pass.needs(side)) return;
  if (!pass.creates_graph()) return pass.set(side, slope.of(pass.grad(), a, b));
  pass.set(side, slope.composed(pass.grad_tensor(), slope.uses_a ? operand_tensor(pass, Side::a, a) : Tensor(),
                                slope.uses_b ? operand_tensor(pass, Side::b, b) : Tensor()));
}

Tensor binary(std::string_view op, Fn fn, const Operands& operands, Slope for_a, Slope for_b) {
  const Operand& a = operands.a;
  const Operand& b = operands.b;
  Array out = map(fn, {a, b}, operands.dtype, operands.dtype);
  const bool tracks_a = tracks(operands.tensors[0]);
  const bool tracks_b = tracks(operands.tensors[1]);
  return record(op, operands.tensors, std::move(out),
                {keep_if((tracks_a && for_a.uses_a) || (tracks_b && for_b.uses_a), a.array),
                 keep_if((tracks_a && for_a.uses_b) || (tracks_b && for_b.uses_b), b.array)},
                [for_a, for_b, constant_a = a.constant, constant_b = b.constant](Backward& pass) {
                  Operand first(constant_a);
                  Operand second(constant_b);
                  first.array = pass.saved(Side::a);
                  second.array = pass.saved(Side::b);
                  set_slope(pass, Side::a, for_a, first, second);
                  set_slope(pass, Side::b, for_b, first, second);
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

}  // namespace

Tensor operator+(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary("add", Fn::add, prepare_operands("add", {&a, &b}), unit_slope, unit_slope);
}

Tensor operator-(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary("sub", Fn::sub, numeric_operands("sub", a, b), unit_slope, negative_slope);
}

Tensor operator*(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary("mul", Fn::mul, prepare_operands("mul", {&a, &b}), times_b, times_a);
}

Tensor operator/(const TensorOrScalar& a, const TensorOrScalar& b) {
  Operands operands = prepare_operands("div", {&a, &b});
  if (!is_floating_point(operands.dtype)) operands.dtype = DType::f32;
  return binary("div", Fn::div, operands, dividend_slope, divisor_slope);
}

Tensor floor_divide(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary("floor_divide", Fn::floor_divide, division_operands("floor_divide", a, b), zero_slope, zero_slope);
}

Tensor remainder(const TensorOrScalar& a, const TensorOrScalar& b) {
  return binary("remainder", Fn::remainder, division_operands("remainder", a, b), unit_slope, modulus_slope);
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
                    if (pass.creates_graph()) return pass.set(pass.grad_tensor() * pass.input(pass.saved()) * 2);
                    pass.set(like_grad(pass.grad(), Fn::scaled_difference, {pass.grad(), pass.saved(), 0, 2}));
                  });
  }
  return binary("pow", Fn::pow, operands, base_slope, exponent_slope);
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
                [low, high](Backward& pass) {
                  if (pass.creates_graph()) {
                    const Tensor input = wrap(pass.saved()).to(pass.grad().dtype());
                    return pass.set(where(logical_and(input >= low, input <= high), pass.grad_tensor(), 0));
                  }
                  pass.set(map(Fn::clamp_grad, {pass.grad(), pass.saved(), low, high}));
                });
}

Tensor lerp(const Tensor& start, const Tensor& end, double weight) {
  floating_array("lerp", start);
  const TensorOrScalar from(start);
  const TensorOrScalar to(end);
  const Operands operands = prepare_operands("lerp", {&from, &to});
  Array out = map(Fn::lerp, {operands.a, operands.b, weight}, operands.dtype, operands.dtype);
  enum class Input : uint8_t { start, end };
  return record("lerp", operands.tensors, std::move(out), {}, [weight](Backward& pass) {
    const auto set_part = [&](Input input, double part) {
      if (!pass.needs(input)) return;
      if (pass.creates_graph()) return pass.set(input, pass.grad_tensor() * part);
      pass.set(input, map(Fn::mul, {pass.grad(), part}));
    };
    set_part(Input::start, 1 - weight);
    set_part(Input::end, weight);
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
    if (pass.creates_graph()) {
      if (pass.needs(Input::a)) pass.set(Input::a, where(wrap(pass.saved()), pass.grad_tensor(), 0));
      if (pass.needs(Input::b)) pass.set(Input::b, where(wrap(pass.saved()), 0, pass.grad_tensor()));
      return;
    }
    if (pass.needs(Input::a)) pass.set(Input::a, map(Fn::where, {pass.saved(), pass.grad(), 0}));
    if (pass.needs(Input::b)) pass.set(Input::b, map(Fn::where, {pass.saved(), 0, pass.grad()}));
  });
}

}  // namespace tessera
