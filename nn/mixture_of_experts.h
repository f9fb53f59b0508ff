#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "module.h"

namespace tessera {

namespace detail {
class Router;
struct RouterState;
}  // namespace detail

namespace nn {

struct MixtureOfExpertsOptions {
  int64_t top_k = 2;           ///< The number of experts that each token goes to.
  bool norm_topk_prob = true;  ///< Divides the chosen experts' probabilities by their sum.
  /// The names of each expert's gate, up and down projections. Mixtral's are "w1", "w3" and "w2".
  std::array<std::string, 3> projection_names{"gate_proj", "up_proj", "down_proj"};
};

/// The weights of one expert, which computes `down(silu(gate(x)) * up(x))`.
struct ExpertWeights {
  Tensor gate;  ///< [intermediate, hidden]
  Tensor up;    ///< [intermediate, hidden]
  Tensor down;  ///< [hidden, intermediate]
};

/// The experts of a `MixtureOfExperts`. Each matrix is a parameter of its own, named as in "3.up_proj.weight". The
/// children only hold the weights, and are never called.
class Experts : public ModuleOf<Tensor(const Tensor&, const Tensor&)> {
 public:
  using Options = MixtureOfExpertsOptions;
  Experts(int64_t hidden_size, int64_t intermediate_size, int64_t num_experts, const Options& options = {});

  /// Maps `rows` [N, hidden], which are sorted by expert, to [N, hidden]. `counts` holds each expert's number of rows,
  /// as i64 [num_experts] on the CPU. An expert with no rows gets a gradient of zeros.
  Tensor forward(const Tensor& rows, const Tensor& counts) override;
  /// The same for the `counts.size()` experts from `first` on. It runs no hooks, and touches no other expert's weights.
  Tensor run(const Tensor& rows, const std::vector<int64_t>& counts, int64_t first = 0) const;

  int64_t size() const { return static_cast<int64_t>(slots_.size()); }
  ExpertWeights weights(int64_t expert) const;

 protected:
  std::string extra_repr() const override;

 private:
  std::vector<std::array<const Tensor*, 3>> slots_;
};

/// A sparse feed-forward layer, as in Mixtral and Qwen3-MoE. A router picks `top_k` experts for each token, and the
/// output is the sum of their outputs, weighted by the router's probabilities. No token is dropped. It maps
/// [..., hidden] to [..., hidden], and its weights start as those of a `Linear` do.
///
/// Each call waits for the device, to read how many tokens each expert gets. On the meta device all get equally many.
class MixtureOfExperts : public Module {
 public:
  using Options = MixtureOfExpertsOptions;
  MixtureOfExperts(int64_t hidden_size, int64_t intermediate_size, int64_t num_experts, const Options& options = {});
  Tensor forward(const Tensor& x) override;
  const Options& options() const { return options_; }

  Tensor& router_weight;  ///< [num_experts, hidden], named "gate.weight".
  Experts& experts;

 protected:
  std::string extra_repr() const override;

 private:
  friend struct detail::RouterState;

  Options options_;
  detail::Router& gate_;
  std::shared_ptr<detail::RouterState> router_;
};

/// The load-balancing loss of Switch Transformers, as transformers computes it: E * sum(f[e] * p[e]), where f[e] is how
/// often a token chooses expert e, and p[e] is the mean probability of e. Both are pooled over every call of the
/// model's `MixtureOfExperts` layers during this object's lifetime, so make one for each step.
///
/// This is for a loop that calls `backward` itself. `dist::PassOptions` and `train::Task` have `balance_loss` instead.
class BalanceLoss {
 public:
  /// `mask`, if given, has a bool for each token that a layer gets, which is false for padding.
  explicit BalanceLoss(const ModuleBase& model, const Tensor& mask = {});
  ~BalanceLoss();
  BalanceLoss(const BalanceLoss&) = delete;
  BalanceLoss& operator=(const BalanceLoss&) = delete;

  /// Returns the loss, which is `top_k` if the routing is even. For a parallelised model this is a collective, which
  /// also pools the ranks' tokens.
  Tensor value() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace nn
}  // namespace tessera
