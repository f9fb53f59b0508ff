#pragma once

#include "../autograd/tensor.h"

// Distributions to sample from, as in `torch.distributions`. Parameters are floating-point tensors that broadcast, and
// their values are not checked. A draw has the shape `sample_shape` followed by that of the parameters. Gradients flow
// through `rsample`, and not through `sample`. Draws use the default generator, and nothing is read on the host.
namespace tessera::nn::distributions {

class Normal {
 public:
  Normal(const Tensor& loc, const Tensor& scale);

  Tensor sample(const Shape& sample_shape = {}) const { return rsample(sample_shape).detach(); }
  Tensor rsample(const Shape& sample_shape = {}) const;
  Tensor log_prob(const Tensor& value) const;
  Tensor entropy() const;

 private:
  Tensor loc_;
  Tensor scale_;
};

class Gumbel {
 public:
  Gumbel(const Tensor& loc, const Tensor& scale);

  Tensor sample(const Shape& sample_shape = {}) const { return rsample(sample_shape).detach(); }
  Tensor rsample(const Shape& sample_shape = {}) const;
  Tensor log_prob(const Tensor& value) const;

 private:
  Tensor loc_;
  Tensor scale_;
};

class Beta {
 public:
  Beta(const Tensor& concentration1, const Tensor& concentration0);

  Tensor sample(const Shape& sample_shape = {}) const;

 private:
  Tensor concentration1_;
  Tensor concentration0_;
};

/// Set exactly one of the two.
struct ProbsOrLogits {
  Tensor probs{};
  Tensor logits{};
};

class Bernoulli {
 public:
  explicit Bernoulli(const ProbsOrLogits& parameters);

  const Tensor& probs() const { return probs_; }
  const Tensor& logits() const { return logits_; }
  Tensor sample(const Shape& sample_shape = {}) const;
  Tensor log_prob(const Tensor& value) const;
  Tensor entropy() const;

 private:
  Tensor probs_;
  Tensor logits_;
};

/// The last dimension lists the categories, and is normalised. Draws are i64 indices into it.
class Categorical {
 public:
  explicit Categorical(const ProbsOrLogits& parameters);

  const Tensor& probs() const { return probs_; }
  const Tensor& logits() const { return logits_; }
  Tensor sample(const Shape& sample_shape = {}) const;
  Tensor log_prob(const Tensor& value) const;
  Tensor entropy() const;

 private:
  Tensor probs_;
  Tensor logits_;
};

/// Draws values between 0 and 1, which approach Bernoulli's as the temperature falls.
class RelaxedBernoulli {
 public:
  RelaxedBernoulli(double temperature, const ProbsOrLogits& parameters);

  Tensor sample(const Shape& sample_shape = {}) const { return rsample(sample_shape).detach(); }
  Tensor rsample(const Shape& sample_shape = {}) const;

 private:
  double temperature_;
  Tensor logits_;
};

/// Draws vectors that sum to 1, which approach one-hot ones as the temperature falls.
class RelaxedOneHotCategorical {
 public:
  RelaxedOneHotCategorical(double temperature, const ProbsOrLogits& parameters);

  Tensor sample(const Shape& sample_shape = {}) const { return rsample(sample_shape).detach(); }
  Tensor rsample(const Shape& sample_shape = {}) const;

 private:
  double temperature_;
  Tensor logits_;
};

}  // namespace tessera::nn::distributions
