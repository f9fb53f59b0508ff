#include "tools/trainer/forward.h"

#include "autograd/ops/elementwise.h"
#include "core/fail.h"
#include "nn/module.h"

namespace tessera::detail {

using train::Batch;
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

int64_t sample_count(const Batch& batch) {
  if (batch.empty()) fail("Trainer: a batch has no tensors");
  for (const Tensor& tensor : batch) {
    if (tensor.dim() == 0 || tensor.size(0) != batch.front().size(0) || tensor.size(0) == 0) {
      fail("Trainer: a batch holds tensors of shapes {} and {}; dimension 0 of each must count its samples",
           batch.front().shape(), tensor.shape());
    }
  }
  return batch.front().size(0);
}

Batch place_batch(const Batch& batch, Device device, Precision precision) {
  const DType weights = compute_type(dtype_of(precision));
  Batch placed;
  placed.reserve(batch.size());
  for (const Tensor& tensor : batch) {
    const DType given = tensor.dtype();
    const bool fits = !is_floating_point(given) || given == dtype_of(precision);
    placed.push_back(tensor.to(device, fits ? given : weights));
  }
  return placed;
}

std::function<Tensor(const Batch&)> forward_function(nn::ModuleBase& model, const train::Task& task) {
  if (task.forward) return task.forward;
  auto* module = dynamic_cast<nn::Module*>(&model);
  if (module == nullptr) fail("Trainer: the model does not map one tensor to one tensor; set Task::forward to call it");
  return [module](const Batch& batch) { return (*module)(batch.front()); };
}

Tensor as_scalar(const Tensor& value, std::string_view name) {
  if (!value.defined()) fail("Trainer: {} returned an undefined tensor; it must return a scalar", name);
  if (value.numel() != 1) {
    fail("Trainer: {} returned shape {}; it must return one number for the batch", name, value.shape());
  }
  return value.dim() == 0 ? value : value.reshape({});
}

Tensor weighted(const Tensor& mean, const Tensor& weight) { return where(weight > 0, mean * weight, 0); }

}  // namespace tessera::detail
