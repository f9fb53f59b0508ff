#pragma once

#include "../tensor.h"

// Statistics accumulate in f32 or wider. A norm returns the dtype of x, whatever the dtype of its weights.
namespace tessera {

Tensor softmax(const Tensor& x, int64_t dim);
Tensor log_softmax(const Tensor& x, int64_t dim);

/// Normalises over the last dimensions of x. Those dimensions, `weight` and `bias` must have `normalized_shape`.
Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);

/// Normalises each channel of x [N, C, ...]. Training uses the batch's statistics and updates the running ones, if any.
Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight = {},
                  const Tensor& bias = {}, bool training = false, double momentum = 0.1, double eps = 1e-5);

/// Normalises groups of consecutive channels in each sample of x [N, C, ...]. `weight` and `bias` are [C].
Tensor group_norm(const Tensor& x, int64_t num_groups, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);

/// Divides by the root mean square of the last dimensions. `eps` defaults to the machine epsilon of f32, or of f64.
Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                std::optional<double> eps = {});

}  // namespace tessera
