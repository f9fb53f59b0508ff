#pragma once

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

/// The number of samples. Throws unless all the tensors agree on it.
int64_t sample_count(const train::Batch& batch);

/// Moves a batch to the device. Floating tensors follow the weights between f32 and f64.
train::Batch place_batch(const train::Batch& batch, Device device, train::Precision precision);

/// The task's forward function, or else one that calls the model.
std::function<Tensor(const train::Batch&)> forward_function(nn::ModuleBase& model, const train::Task& task);

/// Checks that the user's function called `name` gave one number, and returns it as a scalar.
Tensor as_scalar(const Tensor& value, std::string_view name);

/// mean * weight, and 0 where the weight is: the mean of no terms is NaN.
Tensor weighted(const Tensor& mean, const Tensor& weight);

}  // namespace tessera::detail
