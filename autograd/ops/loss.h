#pragma once

#include "../tensor.h"

// Losses of 16-bit inputs are computed and returned in f32.
namespace tessera {

enum class Reduction : uint8_t { none, mean, sum };

struct CrossEntropyOptions {
  int64_t ignore_index = -100;
  Reduction reduction = Reduction::mean;  ///< The mean leaves ignored targets out.
  double label_smoothing = 0;
  Tensor weight{};  ///< Class weights [C]. With class indices as targets, the mean divides by the sum of their weights.
};

/// Computes the cross-entropy of `logits` [N, C, ...] or [C]. `target` holds class indices [N, ...], or probabilities
/// with the logits' shape. On a GPU, an index out of range is reported at the next host read.
Tensor cross_entropy(const Tensor& logits, const Tensor& target, const CrossEntropyOptions& options = {});

struct LossOptions {
  Reduction reduction = Reduction::mean;
};

// The two shapes must be equal: broadcasting a loss is nearly always a mistake.
Tensor mse_loss(const Tensor& input, const Tensor& target, const LossOptions& options = {});
Tensor l1_loss(const Tensor& input, const Tensor& target, const LossOptions& options = {});
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target, const LossOptions& options = {});

}  // namespace tessera
