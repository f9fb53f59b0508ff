#include "tools/trainer/step.h"

#include <algorithm>

#include "autograd/modes.h"
#include "autograd/ops/elementwise.h"
#include "core/fail.h"
#include "core/random.h"
#include "nn/segmented.h"
#include "tools/trainer/forward.h"

namespace tessera::detail {
namespace {

using train::Batch;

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

Batch slice_batch(const Batch& batch, int64_t first, int64_t count) {
  Batch part;
  part.reserve(batch.size());
  for (const Tensor& tensor : batch) part.push_back(tensor.narrow(0, first, count));
  return part;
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

StepOutput TrainStep::operator()(const Batch& batch, int64_t step) {
  optimizer_->zero_grad();
  StepOutput output{.loss = forward_backward(place_batch(batch, device_, options_.precision), step)};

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

Tensor TrainStep::forward_backward(const Batch& batch, int64_t step) {
  std::optional<DetectAnomalyGuard> anomalies;
  if (options_.detect_anomaly) anomalies.emplace();
  const int64_t samples = sample_count(batch);
  const int64_t part_size = std::min(samples, options_.micro_batch_size.value_or(samples));
  const bool whole = part_size == samples;
  const Tensor all_terms = task_.loss_terms && !whole ? terms_of(batch) : Tensor();

  Tensor total;
  for (int64_t first = 0; first < samples; first += part_size) {
    const SamplePositionGuard position({.step = step, .first_sample = first});
    const int64_t count = std::min(part_size, samples - first);
    const Batch part = whole ? batch : slice_batch(batch, first, count);
    Tensor loss = loss_of(part);
    if (all_terms.defined()) {
      loss = weighted(loss, (terms_of(part) / all_terms).to(loss.dtype()));
    } else if (!whole) {
      loss = loss * (static_cast<double>(count) / static_cast<double>(samples));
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

Tensor TrainStep::terms_of(const Batch& batch) const {
  return as_scalar(task_.loss_terms(batch), "loss_terms").to(DType::f64);
}

void TrainStep::backward(const Tensor& loss) {
  if (scaler_) {
    scaler_->backward(loss);
  } else {
    loss.backward();
  }
}

}  // namespace tessera::detail
