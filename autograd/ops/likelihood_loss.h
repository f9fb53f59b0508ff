#pragma once

#include "loss.h"

// Negative log-likelihoods of targets under a predicted distribution. Those of 16-bit inputs are computed and returned
// in f32. Values are not read on the host, so one outside its range gives NaN instead of an error.
namespace tessera {

struct BinaryCrossEntropyOptions {
  Tensor weight{};  ///< Multiplies each term. It broadcasts to the input.
  Reduction reduction = Reduction::mean;
};

/// Takes probabilities from 0 to 1, and targets of the same shape. Logarithms stop at -100, so the loss is finite.
/// `binary_cross_entropy_with_logits` is more accurate than a sigmoid followed by this.
Tensor binary_cross_entropy(const Tensor& probabilities, const Tensor& target,
                            const BinaryCrossEntropyOptions& options = {});

struct PoissonNllLossOptions {
  bool log_input = true;  ///< Whether the input is the logarithm of the rate.
  bool full = false;      ///< Adds Stirling's approximation of log(target!).
  double eps = 1e-8;      ///< Added to a rate before its logarithm is taken.
  Reduction reduction = Reduction::mean;
};

/// Computes rate - target log(rate). The two broadcast if they have equally many dimensions.
Tensor poisson_nll_loss(const Tensor& input, const Tensor& target, const PoissonNllLossOptions& options = {});

struct GaussianNllLossOptions {
  bool full = false;  ///< Adds the constant log(2 pi) / 2.
  double eps = 1e-6;  ///< The least variance. Raising a variance to it does not stop the gradient.
  Reduction reduction = Reduction::mean;
};

/// Computes (log(var) + (input - target)^2 / var) / 2. `var` broadcasts, or has the input's shape without its last
/// size.
Tensor gaussian_nll_loss(const Tensor& input, const Tensor& target, const Tensor& var,
                         const GaussianNllLossOptions& options = {});

}  // namespace tessera
