#pragma once

#include "data/loader.h"
#include "nn/module_base.h"
#include "tools/trainer/options.h"
#include "tools/trainer/task.h"

namespace tessera::detail {

/// The type of matrix products and convolutions.
DType dtype_of(train::Precision precision);

/// Gives the weights the type that the precision asks for. Doing it again changes nothing.
void set_precision(nn::ModuleBase& model, train::Precision precision, bool half_weights);

/// Where the model's parameters are.
Device device_of(const nn::ModuleBase& model);

/// Moves a batch to the device. Floating tensors follow the weights between f32 and f64.
data::Batch place_batch(const data::Batch& batch, Device device, train::Precision precision);

/// The task's forward function, or else one that calls the model.
std::function<Tensor(const data::Batch&)> forward_function(nn::ModuleBase& model, const train::Task& task);

/// Checks that the user's function called `name` gave one number, and returns it as a scalar.
Tensor as_scalar(const Tensor& value, std::string_view name);

/// The task's `loss_terms`, as an f64 scalar.
Tensor loss_terms(const train::Task& task, const data::Batch& batch);

/// How many batches an evaluation takes. Throws if that is none, or has no end.
int64_t batches_to_score(const data::DataLoader& loader, std::optional<int64_t> limit);

/// mean * weight, and 0 where the weight is: the mean of no terms is NaN.
Tensor weighted(const Tensor& mean, const Tensor& weight);

}  // namespace tessera::detail
