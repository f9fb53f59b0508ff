#pragma once

#include "../tensor.h"

// Dimension 0 is the batch. Masks are drawn per sample, as by `rand_per_sample`.
namespace tessera {

/// Zeroes each element with probability p, and divides the rest by 1 - p.
Tensor dropout(const Tensor& x, double p = 0.5, bool training = true);
/// Applies dropout to whole samples (stochastic depth).
Tensor drop_path(const Tensor& x, double p, bool training = true);

// These apply dropout to whole channels of [N, C, ...]. With one dimension fewer than their names imply, `dropout1d`
// and `dropout3d` take the input as a single sample, and `dropout2d` takes it as [N, C, L], as PyTorch does.
Tensor dropout1d(const Tensor& x, double p = 0.5, bool training = true);
Tensor dropout2d(const Tensor& x, double p = 0.5, bool training = true);
Tensor dropout3d(const Tensor& x, double p = 0.5, bool training = true);

}  // namespace tessera
