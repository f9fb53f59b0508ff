#include "tools/trainer/step.h"

#include <algorithm>
#include <limits>

#include "autograd/modes.h"
#include "autograd/ops/elementwise.h"
#include "core/fail.h"
#include "core/random.h"
#include "nn/segmented.h"
#include "tools/trainer/forward.h"

namespace tessera::detail {
namespace {

using data::Batch;

void recompute_layers(nn::ModuleBase& model) {
  const auto* segmented = dynamic_cast<const nn::Segmented*>(&model);
  if (segmented == nullptr) {
    fail("Trainer: recompute needs an nn::Segmented model, which lists its layers; call set_recompute() on its blocks");
  }
  for (const auto& [path, module] : model.named_modules()) {
    for (const nn::Segment& segment : segmented->segments()) {
      if (segment.is_layer && std::count(segment.uses.begin(), segment.uses.end(), path) > 0) module->set_recompute();
    }
  }
}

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

TrainStep::TrainStep(nn::ModuleBase& model, optim::Optimizer& optimizer, train::Task task,
                     const train::TrainerOptions& options)
    : optimizer_(&optimizer), task_(std::move(task)), options_(options), device_(device_of(model)) {
  if (!task_.loss) fail("Trainer: the task has no loss function; set Task::loss");
  task_.forward = forward_function(model, task_);
  set_precision(model, options.precision, options.half_weights);
  if (options.recompute) recompute_layers(model);
  scaler_ = make_scaler(model, options);
}

StepOutput TrainStep::operator()(const Batch& batch) {
  optimizer_->zero_grad();
  StepOutput output{.loss = forward_backward(place_batch(batch, device_, options_.precision))};

  const optim::StepOptions how{.clip_norm = options_.clip_norm, .clip_per_group = options_.clip_per_group};
  const optim::StepResult result = scaler_ ? scaler_->step(*optimizer_, how) : optimizer_->step(how);
  if (scaler_) {
    output.loss_scale = scaler_->loss_scale();
    scaler_->update();
  }
  output.skipped = result.skipped;
  output.grad_norm = result.grad_norm;
  return output;
}

Tensor TrainStep::forward_backward(const Batch& batch) {
  std::optional<DetectAnomalyGuard> anomalies;
  if (options_.detect_anomaly) anomalies.emplace();
  const std::vector<Batch> parts = batch.split(options_.micro_batch_size.value_or(batch.global_size));
  // A batch with no terms has the loss 0.
  const Tensor all_terms =
      task_.loss_terms ? maximum(loss_terms(task_, batch), std::numeric_limits<double>::min()) : Tensor();

  Tensor total;
  for (const Batch& part : parts) {
    const SamplePositionGuard position(part.position());
    Tensor loss = loss_of(part);
    if (all_terms.defined()) {
      loss = weighted(loss, (loss_terms(task_, part) / all_terms).to(loss.dtype()));
    } else if (part.size() != batch.global_size) {
      loss = loss * (static_cast<double>(part.size()) / static_cast<double>(batch.global_size));
    }
    backward(loss);
    total = total.defined() ? total + loss.detach() : loss.detach();
  }
  return total;
}

Tensor TrainStep::loss_of(const Batch& batch) const {
  const AutocastGuard autocast(dtype_of(options_.precision));
  const Tensor loss = as_scalar(task_.loss(task_.forward(batch), batch), "the loss function");
  return loss.to(compute_type(loss.dtype()));
}

void TrainStep::backward(const Tensor& loss) {
  if (scaler_) {
    scaler_->backward(loss);
  } else {
    loss.backward();
  }
}

}  // namespace tessera::detail
