#pragma once

#include <map>
#include <memory>
#include <vector>

#include "distributed/parallel/parallel_state.h"
#include "nn/experts/routing.h"

namespace tessera::detail {

/// Tells the model's mixtures of experts which ranks share the batch, for as long as `state` lives.
void connect_routers(ParallelState& state);

/// Adds `PassOptions::balance_loss` to one training pass over a rank's micro-batches.
///
/// The loss's slope (see routing.h) depends on the routing of the whole global batch in every layer, and the first
/// backward pass needs it. So the routing of whatever has not run by then is counted ahead, without gradients:
/// - Without a pipeline, that is every micro-batch but the first, which is counted in its own forward pass.
/// - In a pipeline it is all of them, because the stages cannot meet for a collective in the middle of a schedule.
///
/// Each layer then adds the slope to the gradient of its probabilities. No schedule needs to know, and the loss needs
/// no path from a stage to the last one.
class BalancePass {
 public:
  /// Runs the counting pass. A collective. `parts` are the micro-batches of `batch`.
  BalancePass(const ParallelState& state, const data::Batch& batch, const std::vector<data::Batch>& parts,
              const dist::PassOptions& options);
  BalancePass(const BalancePass&) = delete;
  BalancePass& operator=(const BalancePass&) = delete;

  /// Sums the counts over the ranks. Call it between the first forward and backward passes. It does nothing twice.
  void settle();
  /// The global batch's balance loss times its coefficient, as an f64 scalar, once it has been settled.
  const Tensor& loss() const { return loss_; }

 private:
  /// Removes the hooks, also if the constructor throws.
  struct Hooks {
    ~Hooks();
    std::vector<HookHandle> handles;
  };

  void count_ahead(const std::vector<data::Batch>& parts, const dist::PassOptions& options);
  Tensor on_routing(const RouterState& router, const Tensor& probabilities, const Tensor& chosen);

  const ParallelState& state_;
  double coefficient_;
  std::vector<nn::MixtureOfExperts*> layers_;
  RoutingTotals totals_;
  std::map<int64_t, Tensor> masks_;  ///< By the first sample of their micro-batch.
  Tensor loss_;
  std::shared_ptr<Tensor> slope_ = std::make_shared<Tensor>();  ///< Shared with nodes that are made before it is known.
  Hooks hooks_;
};

}  // namespace tessera::detail
