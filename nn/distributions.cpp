#include "nn/distributions.h"

#include <cmath>
#include <numbers>

#include "autograd/ops.h"
#include "autograd/ops/support.h"

namespace tessera::nn::distributions {
namespace {

using namespace tessera::detail;

/// `parameter`, expanded to the shape that it shares with `other`.
Tensor broadcast_with(std::string_view name, const Tensor& parameter, const Tensor& other) {
  const Shape& shape = floating_array(name, parameter).shape();
  return parameter.expand(broadcast_shapes(name, shape, floating_array(name, other).shape()));
}

const Tensor& the_one_given(std::string_view name, const ProbsOrLogits& parameters) {
  if (parameters.probs.defined() == parameters.logits.defined()) fail("{}: set exactly one of probs and logits", name);
  const Tensor& given = parameters.probs.defined() ? parameters.probs : parameters.logits;
  floating_array(name, given);
  return given;
}

/// As in PyTorch, a probability stays one rounding error away from 0 and 1, so that its logit is finite.
Tensor inside_unit_interval(const Tensor& probs) {
  const double eps = std::ldexp(1.0, 1 - dtype_trait<&DTypeTraits::digits>(probs.dtype()));
  return clamp(probs, eps, 1 - eps);
}

Shape draw_shape(Shape sample_shape, const Shape& batch) {
  for (const int64_t size : batch) sample_shape.push_back(size);
  return sample_shape;
}

/// In f64 and strictly inside (0, 1), so that logarithms are finite and the tails are not cut short.
Tensor uniform_noise(const Shape& sample_shape, const Tensor& like) {
  return inside_unit_interval(rand(draw_shape(sample_shape, like.shape()), {DType::f64, like.device()}));
}

Tensor gumbel_noise(const Shape& sample_shape, const Tensor& like) {
  return (-log(-log(uniform_noise(sample_shape, like)))).to(like.dtype());
}

/// The logarithm of a Gamma draw, by Marsaglia and Tsang's method for concentration + 1. A round accepts over 95% of
/// its proposals, so after a fixed 12, with no host read, an element is left at the first guess once in 10^15 draws.
Tensor log_gamma_noise(const Shape& sample_shape, const Tensor& concentration) {
  const Tensor alpha = concentration.detach().to(DType::f64);
  const Tensor d = alpha + 2.0 / 3;
  Tensor accepted = ones(draw_shape(sample_shape, alpha.shape()), alpha.options());
  for (int attempt = 0; attempt < 12; ++attempt) {
    const Tensor x = randn_like(accepted);
    const Tensor v = clamp(pow(1 + x * rsqrt(9 * d), 3), 1e-300);
    accepted = where(log(uniform_noise(sample_shape, alpha)) < square(x) / 2 + d * (1 - v + log(v)), v, accepted);
  }
  return log(d * accepted) + log(uniform_noise(sample_shape, alpha)) / alpha;
}

}  // namespace

Normal::Normal(const Tensor& loc, const Tensor& scale)
    : loc_(broadcast_with("Normal", loc, scale)), scale_(broadcast_with("Normal", scale, loc)) {}

Tensor Normal::rsample(const Shape& sample_shape) const {
  return loc_ + scale_ * randn(draw_shape(sample_shape, loc_.shape()), loc_.options());
}

Tensor Normal::log_prob(const Tensor& value) const {
  return square((value - loc_) / scale_) / -2 - log(scale_) - std::log(2 * std::numbers::pi) / 2;
}

Tensor Normal::entropy() const { return log(scale_) + (1 + std::log(2 * std::numbers::pi)) / 2; }

Gumbel::Gumbel(const Tensor& loc, const Tensor& scale)
    : loc_(broadcast_with("Gumbel", loc, scale)), scale_(broadcast_with("Gumbel", scale, loc)) {}

Tensor Gumbel::rsample(const Shape& sample_shape) const { return loc_ + scale_ * gumbel_noise(sample_shape, loc_); }

Tensor Gumbel::log_prob(const Tensor& value) const {
  const Tensor distance = (loc_ - value) / scale_;
  return distance - exp(distance) - log(scale_);
}

Beta::Beta(const Tensor& concentration1, const Tensor& concentration0)
    : concentration1_(broadcast_with("Beta", concentration1, concentration0)),
      concentration0_(broadcast_with("Beta", concentration0, concentration1)) {}

Tensor Beta::sample(const Shape& sample_shape) const {
  const Tensor first = log_gamma_noise(sample_shape, concentration1_);
  return sigmoid(first - log_gamma_noise(sample_shape, concentration0_)).to(concentration1_.dtype());
}

Bernoulli::Bernoulli(const ProbsOrLogits& parameters) {
  const Tensor& given = the_one_given("Bernoulli", parameters);
  if (parameters.logits.defined()) {
    logits_ = given;
    probs_ = sigmoid(given);
  } else {
    const Tensor inside = inside_unit_interval(given);
    logits_ = log(inside) - log1p(-inside);
    probs_ = given;
  }
}

Tensor Bernoulli::sample(const Shape& sample_shape) const {
  return probs_.detach().expand(draw_shape(sample_shape, probs_.shape())).bernoulli();
}

Tensor Bernoulli::log_prob(const Tensor& value) const {
  return -binary_cross_entropy_with_logits(broadcast_with("Bernoulli", logits_, value),
                                           broadcast_with("Bernoulli", value, logits_), {.reduction = Reduction::none});
}

Tensor Bernoulli::entropy() const { return -log_prob(probs_); }

Categorical::Categorical(const ProbsOrLogits& parameters) {
  const Tensor& given = the_one_given("Categorical", parameters);
  if (given.dim() == 0 || given.size(-1) == 0) {
    fail("Categorical: the parameters have shape {}; the last dimension must list a category", given.shape());
  }
  if (parameters.logits.defined()) {
    logits_ = log_softmax(given, -1);
    probs_ = softmax(given, -1);
  } else {
    probs_ = given / given.sum(-1, true);
    logits_ = log(inside_unit_interval(probs_));
  }
}

Tensor Categorical::sample(const Shape& sample_shape) const {
  const Shape batch = with_erased(probs_.shape(), probs_.shape().size() - 1);
  const Tensor sums = probs_.detach().to(DType::f64).cumsum(-1).reshape({batch.numel(), probs_.size(-1)});
  const Tensor targets = rand({batch.numel(), sample_shape.numel()}, sums.options());
  return searchsorted(sums / sums.slice(1, -1), targets, {.right = true}).t().reshape(draw_shape(sample_shape, batch));
}

Tensor Categorical::log_prob(const Tensor& value) const {
  const Tensor chosen = value.to(DType::i64).unsqueeze(-1);
  const Shape shape = broadcast_shapes("Categorical", chosen.shape(), logits_.shape());
  return logits_.expand(shape).gather(-1, chosen.expand(with_size(shape, shape.size() - 1, 1))).squeeze(-1);
}

Tensor Categorical::entropy() const { return -(logits_.masked_fill(isinf(logits_), 0) * probs_).sum(-1); }

RelaxedBernoulli::RelaxedBernoulli(double temperature, const ProbsOrLogits& parameters)
    : temperature_(require_positive("RelaxedBernoulli", "temperature", temperature)),
      logits_(Bernoulli(parameters).logits()) {}

Tensor RelaxedBernoulli::rsample(const Shape& sample_shape) const {
  const Tensor noise = uniform_noise(sample_shape, logits_);
  return sigmoid((logits_ + (log(noise) - log1p(-noise)).to(logits_.dtype())) / temperature_);
}

RelaxedOneHotCategorical::RelaxedOneHotCategorical(double temperature, const ProbsOrLogits& parameters)
    : temperature_(require_positive("RelaxedOneHotCategorical", "temperature", temperature)),
      logits_(Categorical(parameters).logits()) {}

Tensor RelaxedOneHotCategorical::rsample(const Shape& sample_shape) const {
  return softmax((logits_ + gumbel_noise(sample_shape, logits_)) / temperature_, -1);
}

}  // namespace tessera::nn::distributions
