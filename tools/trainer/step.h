#pragma once

#include <memory>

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

/// One optimizer step on one global batch. Nothing here waits for the device.
class TrainStep {
 public:
  /// Gives the model the precision and the recomputation that the options ask for.
  TrainStep(nn::ModuleBase& model, optim::Optimizer& optimizer, train::Task task, const train::TrainerOptions& options);

  StepOutput operator()(const data::Batch& batch);

  Device device() const { return device_; }
  /// Null where nothing is scaled.
  optim::GradScaler* scaler() const { return scaler_.get(); }

 private:
  /// Leaves the gradient of the batch's mean loss in the parameters, and returns that loss.
  Tensor forward_backward(const data::Batch& batch);
  Tensor loss_of(const data::Batch& batch) const;
  void backward(const Tensor& loss);

  optim::Optimizer* optimizer_;
  train::Task task_;
  train::TrainerOptions options_;
  Device device_;
  std::unique_ptr<optim::GradScaler> scaler_;
};

}  // namespace tessera::detail
