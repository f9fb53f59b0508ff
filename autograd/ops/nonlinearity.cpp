#include "autograd/ops/nonlinearity.h"

#include "autograd/ops/math_functions.h"
#include "autograd/ops/normalization.h"
#include "autograd/ops/pointwise.h"

namespace tessera {

using namespace detail;

namespace {

/// x where it is positive, and else depth (exp(x / width) - 1).
Tensor exponential_below_zero(const Tensor& x, double depth, double width) {
  const Tensor below = x <= 0;
  // Positive values stay out of the exponential, whose overflow would make their gradient NaN.
  return where(below, depth * expm1(where(below, x, 0) / width), x);
}

}  // namespace

Tensor celu(const Tensor& x, double alpha) {
  if (alpha == 0) fail("celu: alpha is 0; it must not be, as x is divided by it");
  return rounded_once("celu", x, [alpha](const Tensor& a) { return exponential_below_zero(a, alpha, alpha); });
}

Tensor selu(const Tensor& x) {
  constexpr double alpha = 1.6732632423543772;
  constexpr double scale = 1.0507009873554805;
  return rounded_once("selu", x, [](const Tensor& a) { return scale * exponential_below_zero(a, alpha, 1); });
}

Tensor prelu(const Tensor& x, const Tensor& weight) {
  const int rank = floating_array("prelu", x).rank();
  const int64_t channels = rank > 1 ? x.size(1) : 1;
  const int64_t count = floating_array("prelu", weight).numel();
  require_same_device("prelu", {x, weight});
  if (weight.dim() > 1 || (count != 1 && count != channels)) {
    fail("prelu: weight {} does not fit input {}; it must be [1] or [{}]", weight.shape(), x.shape(), channels);
  }
  const Shape ones = filled_shape(rank, 1);
  return rounded_once("prelu", x, [&](const Tensor& a) {
    return a * where(a > 0, 1, weight.to(a.dtype()).reshape(rank > 1 ? with_size(ones, 1, count) : ones));
  });
}

Tensor softsign(const Tensor& x) {
  return rounded_once("softsign", x.to(real_result("softsign", x)), [](const Tensor& a) { return a / (abs(a) + 1); });
}

Tensor softmin(const Tensor& x, int64_t dim) {
  wrap_dim("softmin", dim, floating_array("softmin", x).shape());
  return softmax(-x, dim);
}

Tensor hardtanh(const Tensor& x, double min_val, double max_val) {
  if (!(min_val <= max_val)) fail("hardtanh: min_val is {}; it must be at most max_val, {}", min_val, max_val);
  return rounded_once("hardtanh", x,
                      [&](const Tensor& a) { return where(a <= min_val, min_val, where(a >= max_val, max_val, a)); });
}

Tensor threshold(const Tensor& x, double limit, double value) {
  floating_array("threshold", x);
  return where(x <= limit, value, x);
}

Tensor hardshrink(const Tensor& x, double lambda) {
  floating_array("hardshrink", x);
  return where(abs(x.detach()) <= lambda, 0, x);
}

Tensor softshrink(const Tensor& x, double lambda) {
  require_non_negative("softshrink", "lambda", lambda);
  return rounded_once("softshrink", x, [lambda](const Tensor& a) {
    return where(abs(a.detach()) <= lambda, 0, a - sign(a.detach()) * lambda);
  });
}

Tensor tanhshrink(const Tensor& x) {
  return rounded_once("tanhshrink", x.to(real_result("tanhshrink", x)), [](const Tensor& a) { return a - tanh(a); });
}

Tensor detail::composed_mish(const Tensor& x) {
  return rounded_once("mish", x, [](const Tensor& a) { return a * tanh(logaddexp(a, 0)); });
}

}  // namespace tessera
