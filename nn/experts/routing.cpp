#include "nn/experts/routing.h"

#include "autograd/modes.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/elementwise.h"
#include "autograd/ops/join.h"
#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

Tensor as_column(const Tensor& mask, Device device) { return mask.to(device).reshape({mask.numel(), 1}); }

}  // namespace

std::vector<nn::MixtureOfExperts*> mixtures_in(const nn::ModuleBase& model) {
  std::vector<nn::MixtureOfExperts*> layers;
  for (const auto& [path, module] : model.named_modules()) {
    if (auto* layer = dynamic_cast<nn::MixtureOfExperts*>(module)) layers.push_back(layer);
  }
  return layers;
}

RoutingTotals::RoutingTotals(std::string_view op, const std::vector<nn::MixtureOfExperts*>& layers) {
  if (layers.empty()) fail<InputError>("{}: the model has no nn::MixtureOfExperts to balance; leave the loss out", op);
  const nn::MixtureOfExperts& first = *layers.front();
  experts_ = first.experts.size();
  for (const nn::MixtureOfExperts* layer : layers) {
    if (layer->experts.size() == experts_) continue;
    fail<InputError>("{}: '{}' has {} experts and '{}' has {}; a balance loss pools layers that have equally many", op,
                     first.path(), experts_, layer->path(), layer->experts.size());
  }
  sums_ = zeros({2 * experts_ + 1}, {.dtype = DType::f64, .device = first.router_weight.device()});
}

void RoutingTotals::add(const Tensor& probabilities, const Tensor& chosen, const Tensor& mask) {
  const NoGradGuard no_grad;
  const int64_t tokens = chosen.size(0);
  if (mask.defined() && (mask.dtype() != DType::boolean || mask.numel() != tokens)) {
    fail("balance loss: the mask is {} {}, and a layer routes {} tokens; it must have one bool for each", mask.dtype(),
         mask.shape(), tokens);
  }
  const TensorOptions wide{.dtype = DType::f64, .device = chosen.device()};
  const Tensor is_token = mask.defined() ? as_column(mask, chosen.device()) : Tensor();
  const Tensor weights = mask.defined() ? is_token.to(DType::f64) : ones({tokens, 1}, wide);
  const Tensor choices =
      zeros({experts_}, wide).scatter_add(0, chosen.flatten(), weights.expand(chosen.shape()).flatten());
  const Tensor kept = mask.defined() ? where(is_token, probabilities, 0) : probabilities;
  sums_ = sums_ + cat({choices, kept.sum(0).to(DType::f64), weights.sum(0)}).to(sums_.device());
}

RoutingTotals RoutingTotals::summed(const std::function<void(const Tensor&)>& reduce) const {
  RoutingTotals copy = *this;
  copy.sums_ = sums_.clone();
  if (reduce) reduce(copy.sums_);
  return copy;
}

Tensor RoutingTotals::slope() const {
  const Tensor tokens = maximum(sums_[2 * experts_], 1);
  return sums_.narrow(0, 0, experts_) * experts_ / (tokens * tokens);
}

Tensor RoutingTotals::loss() const { return (slope() * sums_.narrow(0, experts_, experts_)).sum(); }

Tensor gradient_from_slope(const Tensor& slope, const Tensor& mask, const Shape& shape) {
  const Tensor each = slope.expand(shape);
  return mask.defined() ? where(as_column(mask, slope.device()), each, 0) : each;
}

}  // namespace tessera::detail
