#include "tools/trainer/step.h"

#include "autograd/modes.h"
#include "core/errors/fail.h"
#include "core/graph/plan.h"
#include "distributed/parallel/parallel_state.h"
#include "distributed/pipeline/stages.h"
#include "tools/trainer/forward.h"
#include "tools/trainer/usage.h"

namespace tessera::detail {
namespace {

using data::Batch;

std::unique_ptr<optim::GradScaler> make_scaler(const nn::ModuleBase& model, const train::TrainerOptions& options) {
  const bool scales_loss = options.precision == train::Precision::fp16 && options.loss_scaler.enabled;
  optim::LayerScalerOptions layers = options.layer_scaler;
  if (layers.scales.empty() && !layers.automatic) {
    return scales_loss ? std::make_unique<optim::GradScaler>(options.loss_scaler) : nullptr;
  }
  if (scales_loss && !layers.loss) layers.loss = options.loss_scaler;
  return std::make_unique<optim::LayerScaler>(model, layers);
}

}  // namespace

TrainStep::TrainStep(dist::Parallel& parallel, optim::Optimizer& optimizer, const train::Task& task,
                     const train::TrainerOptions& options, std::function<void()> before_update)
    : parallel_(&parallel),
      optimizer_(&optimizer),
      loss_(task.loss),
      before_update_(std::move(before_update)),
      options_(options),
      device_(device_of(parallel.model())),
      pass_(pass_options(parallel.model(), task, options.precision)) {
  if (!loss_) fail("Trainer: the task has no loss function; set Task::loss");
  // The ranks may have been seeded again since an earlier run.
  ParallelAccess::state(parallel).has_checked_training = false;
  nn::ModuleBase& model = parallel.model();
  set_precision(model, options.precision, options.half_weights);
  if (options.recompute) recompute_layers(model);
  scaler_ = make_scaler(model, options);
  pass_.micro_batch_size = options.micro_batch_size;
  pass_.scaler = scaler_.get();
  if (const auto graph = graph_options(options))
    graph_.emplace([this](const Batch& batch) { return run(batch); }, *graph);
}

StepOutput TrainStep::operator()(const Batch& batch) {
  const Batch placed = place_batch(batch, device_, options_.precision);
  try {
    const auto [loss, skipped, grad_norm, loss_scale] = graph_ ? (*graph_)(placed) : run(placed);
    return {loss, skipped, grad_norm, loss_scale};
  } catch (const graphs::UnfinishedUpdate&) {
    is_updating_ = true;
    throw;
  }
}

TrainStep::Outputs TrainStep::run(const Batch& batch) {
  optimizer_->zero_grad();
  const Tensor loss = forward_backward(batch);
  if (before_update_) before_update_();
  const optim::StepOptions how{.clip_norm = options_.clip_norm, .clip_per_group = options_.clip_per_group};
  is_updating_ = true;
  const optim::StepResult result = scaler_ ? scaler_->step(*optimizer_, how) : optimizer_->step(how);
  const Tensor loss_scale = scaler_ ? scaler_->loss_scale() : Tensor();
  if (scaler_) scaler_->update();
  is_updating_ = false;
  if (graph_ && !options_.keep_gradients) free_gradients();
  return {loss, result.skipped, result.grad_norm, loss_scale};
}

void TrainStep::free_gradients() {
  const int64_t before = detail::state_bytes(parallel_->model(), *optimizer_);
  optimizer_->zero_grad();
  freed_bytes_ = before - detail::state_bytes(parallel_->model(), *optimizer_);
}

int64_t TrainStep::state_bytes() const { return detail::state_bytes(parallel_->model(), *optimizer_) + freed_bytes_; }

Tensor TrainStep::forward_backward(const Batch& batch) {
  std::optional<DetectAnomalyGuard> anomalies;
  if (options_.detect_anomaly) anomalies.emplace();
  return parallel_->forward_backward(batch, loss_, pass_);
}

}  // namespace tessera::detail
