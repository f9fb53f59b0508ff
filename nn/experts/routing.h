#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "nn/mixture_of_experts.h"

// What the balance loss needs from the routers. Over R tokens, counted once in each layer, let C[e] be the number that
// chose expert e, and P[e] the sum of their probabilities for it. With E experts,
//
//     loss = E * sum(C[e] * P[e]) / R^2
//
// C, P and R are sums, so layers, micro-batches and ranks add them up in any order. Only P has a gradient, and so every
// token's probabilities get the same one: the slope E * C / R^2.
namespace tessera::detail {

/// Sees a layer's probabilities [tokens, E] and choices [tokens, k], and returns the probabilities to go on with. It
/// does not run in a recomputation, so it must save nothing for backward.
using RoutingHook = std::function<Tensor(const Tensor& probabilities, const Tensor& chosen)>;

struct RouterState {
  static const std::shared_ptr<RouterState>& of(const nn::MixtureOfExperts& layer) { return layer.router_; }

  /// This rank's gradient for the global batch's loss is the slope times this.
  double gradient_factor() const { return static_cast<double>(gradient_peers) / tensor_ranks; }

  HookList<RoutingHook> hooks{};
  /// The running pass is wanted only for its routing, so the model's output is dropped.
  bool is_only_counting = false;

  // `parallelize` sets the rest.
  int tensor_ranks = 1;    ///< That route the same tokens, and each compute one term of the router's gradient.
  int gradient_peers = 1;  ///< That route other tokens, and average their gradients.
  std::function<void(const Tensor&)> sum_over_peers{};
};

std::vector<nn::MixtureOfExperts*> mixtures_in(const nn::ModuleBase& model);

/// The sums C, P and R. `mask` is undefined, or has a bool for each token that is false for padding.
class RoutingTotals {
 public:
  /// Throws InputError unless there are layers, and they have equally many experts.
  RoutingTotals(std::string_view op, const std::vector<nn::MixtureOfExperts*>& layers);

  void add(const Tensor& probabilities, const Tensor& chosen, const Tensor& mask);
  /// A copy, which `reduce` has summed over ranks in place.
  RoutingTotals summed(const std::function<void(const Tensor&)>& reduce) const;

  // These are f64, and zero if no token counts.
  Tensor loss() const;
  Tensor slope() const;

 private:
  int64_t experts_ = 0;
  Tensor sums_;  ///< f64 [2 E + 1].
};

/// The gradient of probabilities of `shape`: the `slope` [E] for each token that is not padding.
Tensor gradient_from_slope(const Tensor& slope, const Tensor& mask, const Shape& shape);

}  // namespace tessera::detail
