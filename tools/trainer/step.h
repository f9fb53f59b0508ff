#pragma once

#include <memory>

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
  /// Gives the model the precision and the recomputation that the options ask for.
  TrainStep(dist::Parallel& parallel, optim::Optimizer& optimizer, const train::Task& task,
            const train::TrainerOptions& options);

  StepOutput operator()(const data::Batch& batch);

  Device device() const { return device_; }
  /// Null where nothing is scaled.
  optim::GradScaler* scaler() const { return scaler_.get(); }

 private:
  Tensor forward_backward(const data::Batch& batch);

  dist::Parallel* parallel_;
  optim::Optimizer* optimizer_;
  train::BatchFunction loss_;
  train::TrainerOptions options_;
  Device device_;
  std::unique_ptr<optim::GradScaler> scaler_;
  dist::PassOptions pass_;
};

}  // namespace tessera::detail
