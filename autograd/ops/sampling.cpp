#include "autograd/ops/sampling.h"

#include <cmath>

#include "autograd/ops/creation.h"
#include "autograd/ops/in_place.h"
#include "autograd/ops/positions.h"
#include "autograd/ops/support.h"
#include "core/dispatch/context.h"

namespace tessera {

using namespace detail;

namespace {

TensorOptions options_like(std::string_view op, const Tensor& other, const LikeOptions& options) {
  impl_of(other, op);
  return {options.dtype.value_or(other.dtype()), options.device.value_or(other.device()), options.requires_grad};
}

TensorOptions floating_options_like(std::string_view op, const Tensor& other, const LikeOptions& options) {
  const TensorOptions result = options_like(op, other, options);
  if (!is_floating_point(*result.dtype)) {
    fail("{}: {} is not a floating type; set a dtype, or use randint_like", op, *result.dtype);
  }
  return result;
}

Tensor redraw(std::string_view op, const Tensor& x, op::Random how, Generator& generator) {
  const Array values = Array::empty(array_of(x, op).shape(), x.dtype(), x.device());
  how.key = draw_key([&] { return next_key(generator); });
  fill_random(values, how);
  return overwrite(op, x, wrap(values));
}

/// As in PyTorch, a draw stays in the autograd graph, and gives its parameter a gradient of 0.
Tensor with_zero_gradient(const Tensor& draw, const Tensor& parameter) {
  if (!tracks(parameter)) return draw;
  return where(full({}, true, {.device = draw.device()}), draw, parameter.type_as(draw));
}

}  // namespace

Tensor rand_like(const Tensor& other, const LikeOptions& options, Generator& generator) {
  const TensorOptions like = floating_options_like("rand_like", other, options);
  return rand(other.shape(), like, generator);
}

Tensor randn_like(const Tensor& other, const LikeOptions& options, Generator& generator) {
  const TensorOptions like = floating_options_like("randn_like", other, options);
  return randn(other.shape(), like, generator);
}

Tensor randint_like(const Tensor& other, int64_t low, int64_t high, const LikeOptions& options, Generator& generator) {
  const TensorOptions like = options_like("randint_like", other, options);
  return randint(low, high, other.shape(), like, generator);
}

Tensor randint_like(const Tensor& other, int64_t high) { return randint_like(other, 0, high); }

Tensor normal(const TensorOrScalar& mean, const TensorOrScalar& std, Generator& generator) {
  const Operands operands = prepare_operands("normal", {&mean, &std});
  if (mean.scalar() && std.scalar()) fail("normal: at least one operand must be a tensor; for numbers, use normal_");
  const DType dtype = floating_array("normal", (mean.scalar() ? std : mean).tensor()).dtype();
  const Device device = (mean.scalar() ? operands.b : operands.a).array.device();
  const Shape shape = broadcast_shapes("normal", operands.a.array.shape(), operands.b.array.shape());
  Tensor noise = randn(shape, {compute_type(dtype), device}, generator);
  if (std.scalar()) {
    require_non_negative("normal", "std", std.scalar()->to<double>());
  } else {
    noise = noise + checked_none("normal: std must be 0 or more; the violation count", logical_not(std >= 0));
  }
  const Tensor draw = (mean + std * noise).to(dtype).detach();
  return with_zero_gradient(with_zero_gradient(draw, mean.tensor()), std.tensor());
}

Tensor Tensor::bernoulli(Generator& generator) const {
  floating_array("bernoulli", *this);
  const Tensor zero = checked_none("bernoulli: each probability must be from 0 to 1; the violation count",
                                   ge(0).logical_and(le(1)).logical_not());
  // f32 draws are multiples of 2^-24, which would overstate smaller probabilities.
  return with_zero_gradient(gt(rand(shape(), {DType::f64, device()}, generator) + zero).to(dtype()), *this);
}

Tensor Tensor::uniform_(double from, double to, Generator& generator) const {
  floating_array("uniform_", *this);
  if (!(from <= to && std::isfinite(to - from))) {
    fail("uniform_: the range is from {} to {}; it must be finite and ascending", from, to);
  }
  return redraw("uniform_", *this, {.distribution = op::Random::Distribution::uniform, .low = from, .high = to},
                generator);
}

Tensor Tensor::normal_(double mean, double std, Generator& generator) const {
  floating_array("normal_", *this);
  require_non_negative("normal_", "std", std);
  return redraw("normal_", *this, {.distribution = op::Random::Distribution::normal, .mean = mean, .stddev = std},
                generator);
}

Tensor Tensor::bernoulli_(double p, Generator& generator) const {
  require_probability("bernoulli_", "p", p);
  return redraw("bernoulli_", *this, {.distribution = op::Random::Distribution::bernoulli, .high = 1, .probability = p},
                generator);
}

Tensor Tensor::exponential_(double lambda, Generator& generator) const {
  floating_array("exponential_", *this);
  if (!(lambda > 0)) fail("exponential_: lambda is {}; it must be positive", lambda);
  // In f64, a draw of exactly 0 is too rare to matter to callers who take the logarithm.
  return overwrite("exponential_", *this, (-rand(shape(), {DType::f64, device()}, generator)).log1p() / -lambda);
}

}  // namespace tessera
