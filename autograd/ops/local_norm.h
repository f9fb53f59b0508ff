#pragma once

#include "../tensor.h"

// Norms of x [N, C, ...] that work within each sample. They compute in f32 or wider, and return the dtype of x.
namespace tessera {

/// Normalises each channel of each sample. With `use_input_stats` it uses the input's statistics, and moves the running
/// ones, if any, towards their mean over the batch. Otherwise it uses the running ones.
Tensor instance_norm(const Tensor& x, const Tensor& running_mean = {}, const Tensor& running_var = {},
                     const Tensor& weight = {}, const Tensor& bias = {}, bool use_input_stats = true,
                     double momentum = 0.1, double eps = 1e-5);

struct LocalResponseNormOptions {
  double alpha = 1e-4;
  double beta = 0.75;
  double k = 1;
};

/// Divides by (k + alpha m)^beta, where m is the mean square over `size` neighbouring channels.
Tensor local_response_norm(const Tensor& x, int64_t size, const LocalResponseNormOptions& options = {});

}  // namespace tessera
