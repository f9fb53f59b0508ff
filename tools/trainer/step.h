#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>

#include "distributed/parallel.h"
#include "tools/trainer/options.h"
#include "tools/trainer/task.h"

namespace tessera::detail {

/// Scalars on the device. All but the loss may be undefined.
struct StepOutput {
  Tensor loss;
  Tensor skipped;
  Tensor grad_norm;
  Tensor loss_scale;  ///< The one that this step used.
};

/// One optimizer step on this rank's share of one global batch. Nothing here waits for the device.
class TrainStep {
 public:
  /// Gives the model the precision and the recomputation that the options ask for. `before_update` may throw to
  /// leave the weights as they are; a replay does not call it.
  TrainStep(dist::Parallel& parallel, optim::Optimizer& optimizer, const train::Task& task,
            const train::TrainerOptions& options, std::function<void()> before_update = {});
  TrainStep(const TrainStep&) = delete;
  TrainStep& operator=(const TrainStep&) = delete;

  StepOutput operator()(const data::Batch& batch);

  Device device() const { return device_; }
  /// All zero in eager mode.
  GraphStats graph_stats() const { return graph_ ? graph_->stats() : GraphStats(); }
  /// Null where nothing is scaled.
  optim::GradScaler* scaler() const { return scaler_.get(); }
  /// The memory of the weights, the optimizer's state and the gradients, also of those that a step has freed.
  int64_t state_bytes() const;
  /// After a step has thrown: whether the optimizer had begun to change the weights.
  bool is_updating() const { return is_updating_; }

 private:
  using Outputs = std::array<Tensor, 4>;  ///< The fields of a StepOutput.

  Outputs run(const data::Batch& batch);
  Tensor forward_backward(const data::Batch& batch);
  void free_gradients();

  dist::Parallel* parallel_;
  optim::Optimizer* optimizer_;
  train::BatchFunction loss_;
  std::function<void()> before_update_;
  train::TrainerOptions options_;
  Device device_;
  std::unique_ptr<optim::GradScaler> scaler_;
  dist::PassOptions pass_;
  std::optional<Graph<Outputs(const data::Batch&)>> graph_;
  bool is_updating_ = false;
  int64_t freed_bytes_ = 0;
};

}  // namespace tessera::detail
