#include "tools/trainer/forward.h"

#include <algorithm>

#include "autograd/ops/elementwise.h"
#include "core/fail.h"
#include "nn/module.h"

namespace tessera::detail {

using data::Batch;
using train::Precision;

DType dtype_of(Precision precision) {
  if (precision == Precision::fp64) return DType::f64;
  if (precision == Precision::fp32) return DType::f32;
  return precision == Precision::bf16 ? DType::bf16 : DType::f16;
}

void set_precision(nn::ModuleBase& model, Precision precision, bool half_weights) {
  const DType dtype = dtype_of(precision);
  if (half_weights && !is_16_bit(dtype)) fail("Trainer: half_weights needs the precision bf16 or fp16, not {}", dtype);
  model.to(half_weights ? dtype : compute_type(dtype), {.master_weights = half_weights});
}

Device device_of(const nn::ModuleBase& model) {
  const std::vector<Tensor> parameters = model.parameters();
  if (parameters.empty()) fail("Trainer: the model has no parameters; register its layers with add<>()");
  return parameters.front().device();
}

Batch place_batch(const Batch& batch, Device device, Precision precision) {
  const DType weights = compute_type(dtype_of(precision));
  Batch placed = batch;
  for (Tensor& tensor : placed.tensors) {
    const DType given = tensor.dtype();
    const bool fits = !is_floating_point(given) || given == dtype_of(precision);
    tensor = tensor.to(device, fits ? given : weights);
  }
  return placed;
}

std::function<Tensor(const Batch&)> forward_function(nn::ModuleBase& model, const train::Task& task) {
  if (task.forward) return task.forward;
  auto* module = dynamic_cast<nn::Module*>(&model);
  if (module == nullptr) fail("Trainer: the model does not map one tensor to one tensor; set Task::forward to call it");
  return [module](const Batch& batch) { return (*module)(batch[0]); };
}

Tensor as_scalar(const Tensor& value, std::string_view name) {
  if (!value.defined()) fail("Trainer: {} returned an undefined tensor; it must return a scalar", name);
  if (value.numel() != 1) {
    fail("Trainer: {} returned shape {}; it must return one number for the batch", name, value.shape());
  }
  return value.dim() == 0 ? value : value.reshape({});
}

Tensor loss_terms(const train::Task& task, const Batch& batch) {
  return as_scalar(task.loss_terms(batch), "loss_terms").to(DType::f64);
}

int64_t batches_to_score(const data::DataLoader& loader, std::optional<int64_t> limit) {
  if (!limit && loader.dataset().size() == data::Dataset::endless) {
    fail("evaluate: the dataset is endless; limit the number of batches");
  }
  const int64_t batches = std::min(loader.size(), limit.value_or(loader.size()));
  if (batches < 1) fail("evaluate: there are {} batches to score; there must be at least 1", batches);
  return batches;
}

Tensor weighted(const Tensor& mean, const Tensor& weight) { return where(weight > 0, mean * weight, 0); }

}  // namespace tessera::detail
