#include "autograd/ops/likelihood_loss.h"

#include <cmath>
#include <numbers>

#include "autograd/ops/creation.h"
#include "autograd/ops/loss_support.h"
#include "autograd/ops/pointwise.h"

namespace tessera {

using namespace detail;

namespace {

Tensor floored_logarithm(const Tensor& logarithm) { return clamp(logarithm, -100); }

}  // namespace

Tensor binary_cross_entropy(const Tensor& probabilities, const Tensor& target,
                            const BinaryCrossEntropyOptions& options) {
  constexpr std::string_view op = "binary_cross_entropy";
  const DType dtype = broadcast_loss_type(op, {probabilities, target});
  if (probabilities.shape() != target.shape()) {
    fail("{}: input {} and target {} must have one shape; reshape or expand one of them", op, probabilities.shape(),
         target.shape());
  }
  const Tensor terms = with_slopes(
      op, probabilities.to(dtype), target.to(dtype),
      [](const Tensor& p, const Tensor& y) {
        return (y - 1) * floored_logarithm(log1p(-p)) - y * floored_logarithm(log(p));
      },
      // PyTorch's floor, which it holds as a float.
      [](const Tensor& p, const Tensor& y) { return (p - y) / clamp((1 - p) * p, 1e-12F); },
      [](const Tensor& p, const Tensor&) { return floored_logarithm(log1p(-p)) - floored_logarithm(log(p)); });
  return reduced(weighted_terms(op, terms, options.weight), options.reduction);
}

Tensor poisson_nll_loss(const Tensor& input, const Tensor& target, const PoissonNllLossOptions& options) {
  const DType dtype = broadcast_loss_type("poisson_nll_loss", {input, target});
  const Tensor x = input.to(dtype);
  const Tensor y = target.to(dtype);
  Tensor losses = options.log_input ? exp(x) - y * x : x - y * log(x + options.eps);
  if (options.full) {
    const Tensor small = y <= 1;
    const Tensor count = where(small, 1, y);
    losses = losses + where(small, 0, count * log(count) - count + 0.5 * log(2 * std::numbers::pi * count));
  }
  return reduced(losses, options.reduction);
}

Tensor gaussian_nll_loss(const Tensor& input, const Tensor& target, const Tensor& var,
                         const GaussianNllLossOptions& options) {
  constexpr std::string_view op = "gaussian_nll_loss";
  const Shape shape = floating_array(op, input).shape();
  const bool is_per_row = !shape.empty() && floating_array(op, var).shape() == with_erased(shape, shape.size() - 1);
  const Tensor spread = is_per_row ? var.unsqueeze(-1) : var;
  const bool is_shared = broadcasts_to(array_of(target, op).shape(), shape);
  const DType dtype = broadcast_loss_type(op, {input, is_shared ? target.expand(shape) : target, spread});
  const Tensor variance = with_slope(
      op, spread.to(dtype), [&](const Tensor& v) { return where(v < 0, std::nan(""), clamp(v, options.eps)); },
      [](const Tensor& v) { return ones({}, v.options()); });
  const Tensor losses = 0.5 * (log(variance) + square(input.to(dtype) - target.to(dtype)) / variance);
  return reduced(options.full ? losses + 0.5 * std::log(2 * std::numbers::pi) : losses, options.reduction);
}

}  // namespace tessera
