#pragma once

#include "../tensor.h"

// Statistics accumulate in f32 or wider. Norms keep the dtype of x, whatever that of their weights.
namespace tessera {

Tensor softmax(const Tensor& x, int64_t dim);
Tensor log_softmax(const Tensor& x, int64_t dim);

/// Over the last dimensions of x, which must be `normalized_shape`, as must weight and bias.
Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);

/// Per channel of x [N, C, ...]. Training uses the batch's statistics, and updates the running ones if given.
Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight = {},
                  const Tensor& bias = {}, bool training = false, double momentum = 0.1, double eps = 1e-5);

/// Over each sample's groups of consecutive channels in x [N, C, ...]. weight and bias are [C].
Tensor group_norm(const Tensor& x, int64_t num_groups, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);

/// Divides by the root mean square of the last dimensions. Unset, `eps` is the machine epsilon of f32, or of f64.
Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {},
                std::optional<double> eps = {});

}  // namespace tessera
