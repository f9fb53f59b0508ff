#pragma once

#include <optional>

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
  /// Multiplies each element's loss, and broadcasts to the input. As in PyTorch, the mean of `mse_loss` and `l1_loss`
  /// then divides by the sum of the weights, and that of the binary cross-entropy still by the number of elements.
  std::optional<Tensor> weight{};
  /// For the binary cross-entropy only: multiplies the loss of positive targets, and broadcasts to the input.
  std::optional<Tensor> pos_weight{};
};

// The two shapes must be equal: broadcasting a loss is nearly always a mistake.
Tensor mse_loss(const Tensor& input, const Tensor& target, const LossOptions& options = {});
Tensor l1_loss(const Tensor& input, const Tensor& target, const LossOptions& options = {});
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target, const LossOptions& options = {});

struct SmoothL1LossOptions {
  Reduction reduction = Reduction::mean;
  double beta = 1;
};

/// For a difference d, computes d^2 / (2 beta) where |d| < beta, and |d| - beta / 2 elsewhere.
Tensor smooth_l1_loss(const Tensor& input, const Tensor& target, const SmoothL1LossOptions& options = {});

struct HuberLossOptions {
  Reduction reduction = Reduction::mean;
  double delta = 1;
};

/// Computes `delta` times the smooth L1 loss with that beta.
Tensor huber_loss(const Tensor& input, const Tensor& target, const HuberLossOptions& options = {});

struct NLLLossOptions {
  Tensor weight{};  ///< Class weights [C], which get no gradient. The mean divides by the sum of the targets' weights.
  int64_t ignore_index = -100;
  Reduction reduction = Reduction::mean;  ///< The mean leaves ignored targets out.
};

/// Computes the negative log-likelihood of class indices [N, ...], given log-probabilities [N, C, ...] or [C].
Tensor nll_loss(const Tensor& input, const Tensor& target, const NLLLossOptions& options = {});

/// `batchmean` divides the sum by the size of dimension 0, which gives the mean divergence of a batch of distributions.
enum class KLDivReduction : uint8_t { none, mean, sum, batchmean };

struct KLDivOptions {
  KLDivReduction reduction = KLDivReduction::mean;
  bool log_target = false;  ///< The target holds log-probabilities too.
};

/// Computes target (log target - input), the terms of the Kullback-Leibler divergence. `input` holds log-probabilities.
Tensor kl_div(const Tensor& input, const Tensor& target, const KLDivOptions& options = {});

}  // namespace tessera
