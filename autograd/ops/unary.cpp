#include <numbers>

#include "autograd/engine/higher_order.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

enum class From : uint8_t { input, output };

Tensor gelu_slope(const Tensor& x) {
  constexpr double root_half = std::numbers::sqrt2 / 2;
  return (1 + erf(x * root_half)) / 2 + x * exp(square(x) / -2) * (std::numbers::inv_sqrtpi * root_half);
}

Tensor tanh_gelu_slope(const Tensor& x) {
  constexpr double gain = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr double cubic = 0.044715;
  const Tensor squared = square(x);
  const Tensor gate = sigmoid(gain * x * (1 + cubic * squared));
  return gate + x * gate * (1 - gate) * gain * (1 + 3 * cubic * squared);
}

/// The row `slope` of core/ops/elementwise_table.h, in operations that can be differentiated. It is undefined for a row
/// that has no such form.
Tensor composed_slope(Fn slope, const Tensor& grad, const Tensor& b) {
  switch (slope) {
    case Fn::abs_grad:
      return grad * sign(b);
    case Fn::relu_grad:
      return flat_in(where(b <= 0, 0, grad), b);
    case Fn::sqrt_grad:
      return grad / (2 * b);
    case Fn::rsqrt_grad:
      return -0.5 * grad * b * square(b);
    case Fn::mul:
      return grad * b;
    case Fn::expm1_grad:
      return grad * (b + 1);
    case Fn::div:
      return grad / b;
    case Fn::log1p_grad:
      return grad / (b + 1);
    case Fn::sin_grad:
      return grad * cos(b);
    case Fn::cos_grad:
      return -grad * sin(b);
    case Fn::tanh_grad:
      return grad * (1 - square(b));
    case Fn::erf_grad:
      return grad * (2 * std::numbers::inv_sqrtpi) * exp(-square(b));
    case Fn::sigmoid_grad:
      return grad * b * (1 - b);
    case Fn::silu_grad:
      return grad * sigmoid(b) * (1 + b * sigmoid(-b));
    case Fn::gelu_grad:
      return grad * gelu_slope(b);
    case Fn::gelu_tanh_grad:
      return grad * tanh_gelu_slope(b);
    default:
      return {};
  }
}

void unary_backward(Backward& pass, Fn slope, From from) {
  if (pass.creates_graph()) {
    const DType wide = compute_type(pass.grad().dtype());
    const Tensor at = from == From::input ? pass.input(pass.saved()) : pass.result(pass.saved());
    const Tensor grad = composed_slope(slope, pass.grad_tensor().to(wide), at.to(wide));
    if (grad.defined()) return pass.set(grad);
  }
  pass.set(map(slope, {pass.grad(), pass.saved()}));
}

/// `slope` is a function of the gradient and of the operation's input or output.
Tensor unary(Fn fn, const Tensor& x, DType dtype, Fn slope, From from) {
  const Array& input = array_of(x);
  const Array out = map(fn, {input}, dtype, dtype);
  return record(info(fn).name, {x}, out, {from == From::input ? input : out},
                [slope, from](Backward& pass) { unary_backward(pass, slope, from); });
}

DType real_type(std::string_view op, const Tensor& x) {
  const DType dtype = array_of(x, op).dtype();
  return is_floating_point(dtype) ? dtype : DType::f32;
}

DType numeric_type(std::string_view op, const Tensor& x) {
  const DType dtype = array_of(x, op).dtype();
  if (dtype == DType::boolean) fail("{}: the tensor is bool; use the logical functions, or convert it with to()", op);
  return dtype;
}

Tensor real(Fn fn, const Tensor& x, Fn slope, From from) {
  return unary(fn, x, real_type(info(fn).name, x), slope, from);
}

/// For functions whose results or slopes can leave the range of 16 bits.
Tensor wide(Fn fn, const Tensor& x, Fn slope, From from) {
  return unary(fn, x, wide_under_autocast(real_type(info(fn).name, x)), slope, from);
}

/// For functions that are flat wherever they have a slope.
Tensor stepwise(std::string_view op, Fn fn, const Tensor& x) {
  const bool applies = is_floating_point(numeric_type(op, x)) || info(fn).domain == Domain::any;
  return record(op, {x}, map(applies ? fn : Fn::copy, {array_of(x)}), {}, [](Backward& pass) {
    if (pass.creates_graph()) return pass.set(zeros_like(pass.grad_tensor()));
    pass.set(full_array(pass.grad().shape(), 0, pass.grad().dtype(), pass.grad().device()));
  });
}

}  // namespace

Tensor operator-(const Tensor& x) {
  numeric_type("neg", x);
  return record("neg", {x}, map(Fn::neg, {array_of(x)}), {}, [](Backward& pass) {
    if (pass.creates_graph()) return pass.set(-pass.grad_tensor());
    pass.set(map(Fn::neg, {pass.grad()}));
  });
}

Tensor abs(const Tensor& x) { return unary(Fn::abs, x, numeric_type("abs", x), Fn::abs_grad, From::input); }
Tensor relu(const Tensor& x) { return unary(Fn::relu, x, numeric_type("relu", x), Fn::relu_grad, From::output); }
Tensor sign(const Tensor& x) {
  return array_of(x, "sign").dtype() == DType::boolean ? x.clone() : stepwise("sign", Fn::sign, x);
}
Tensor floor(const Tensor& x) { return stepwise("floor", Fn::floor, x); }
Tensor ceil(const Tensor& x) { return stepwise("ceil", Fn::ceil, x); }
Tensor round(const Tensor& x) { return stepwise("round", Fn::round, x); }

Tensor square(const Tensor& x) {
  impl_of(x, "square");
  return pow(x, 2);
}

Tensor reciprocal(const Tensor& x) { return 1 / x.to(wide_under_autocast(real_type("reciprocal", x))); }
Tensor sqrt(const Tensor& x) { return real(Fn::sqrt, x, Fn::sqrt_grad, From::output); }
Tensor rsqrt(const Tensor& x) { return wide(Fn::rsqrt, x, Fn::rsqrt_grad, From::output); }
Tensor exp(const Tensor& x) { return wide(Fn::exp, x, Fn::mul, From::output); }
Tensor expm1(const Tensor& x) { return wide(Fn::expm1, x, Fn::expm1_grad, From::output); }
Tensor log(const Tensor& x) { return wide(Fn::log, x, Fn::div, From::input); }
Tensor log1p(const Tensor& x) { return wide(Fn::log1p, x, Fn::log1p_grad, From::input); }
Tensor sin(const Tensor& x) { return real(Fn::sin, x, Fn::sin_grad, From::input); }
Tensor cos(const Tensor& x) { return real(Fn::cos, x, Fn::cos_grad, From::input); }
Tensor tanh(const Tensor& x) { return real(Fn::tanh, x, Fn::tanh_grad, From::output); }
Tensor erf(const Tensor& x) { return real(Fn::erf, x, Fn::erf_grad, From::input); }
Tensor sigmoid(const Tensor& x) { return real(Fn::sigmoid, x, Fn::sigmoid_grad, From::output); }
Tensor silu(const Tensor& x) { return real(Fn::silu, x, Fn::silu_grad, From::input); }

Tensor gelu(const Tensor& x, GeluForm form) {
  return form == GeluForm::tanh ? real(Fn::gelu_tanh, x, Fn::gelu_tanh_grad, From::input)
                                : real(Fn::gelu, x, Fn::gelu_grad, From::input);
}

}  // namespace tessera
