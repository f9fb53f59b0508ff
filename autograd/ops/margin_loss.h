#pragma once

#include "loss.h"

// Losses that push scores or embeddings apart by a margin. Those of 16-bit inputs are computed and returned in f32.
// Arguments broadcast only if they have equally many dimensions, so [N, 1] against [N] is an error.
namespace tessera {

struct MarginLossOptions {
  std::optional<double> margin{};  ///< The default is 1 for `hinge_embedding_loss`, and 0 for the others.
  Reduction reduction = Reduction::mean;
};

// In these, each target is 1 or -1.

/// Computes max(0, margin - target (a - b)).
Tensor margin_ranking_loss(const Tensor& a, const Tensor& b, const Tensor& target,
                           const MarginLossOptions& options = {});
/// Gives the distance where the target is 1, and max(0, margin - distance) where it is -1.
Tensor hinge_embedding_loss(const Tensor& distance, const Tensor& target, const MarginLossOptions& options = {});
/// For rows a and b [N, K] and `target` [N], gives 1 - cos where the target is 1, and max(0, cos - margin) where -1.
Tensor cosine_embedding_loss(const Tensor& a, const Tensor& b, const Tensor& target,
                             const MarginLossOptions& options = {});

struct SoftMarginLossOptions {
  Tensor weight{};  ///< Multiplies each term. It broadcasts to the input.
  Reduction reduction = Reduction::mean;
};

/// Computes log(1 + exp(-target input)), for targets of 1 or -1.
Tensor soft_margin_loss(const Tensor& input, const Tensor& target, const SoftMarginLossOptions& options = {});
/// Gives each row's mean binary cross-entropy, for `logits` [N, C] and targets of 0 or 1.
Tensor multilabel_soft_margin_loss(const Tensor& logits, const Tensor& target,
                                   const SoftMarginLossOptions& options = {});

struct MultiMarginLossOptions {
  int64_t p = 1;  ///< 1 or 2.
  double margin = 1;
  Tensor weight{};  ///< Class weights [C].
  Reduction reduction = Reduction::mean;
};

/// For `scores` [N, C] or [C] and class indices, sums max(0, margin - scores[target] + scores[c])^p / C over the other
/// classes c.
Tensor multi_margin_loss(const Tensor& scores, const Tensor& target, const MultiMarginLossOptions& options = {});

struct TripletMarginLossOptions {
  double margin = 1;
  double p = 2;
  double eps = 1e-6;
  bool swap = false;  ///< Measures the negative from the positive, where that is nearer to it than the anchor is.
  Reduction reduction = Reduction::mean;
};

/// Computes max(0, d(anchor, positive) - d(anchor, negative) + margin), where d is `pairwise_distance`.
Tensor triplet_margin_loss(const Tensor& anchor, const Tensor& positive, const Tensor& negative,
                           const TripletMarginLossOptions& options = {});

}  // namespace tessera
