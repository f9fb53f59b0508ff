#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "../../data/batch.h"

namespace tessera::train {

/// Computes a scalar mean over a batch, such as the loss. It should not read tensors on the host.
using BatchFunction = std::function<Tensor(const Tensor& output, const data::Batch& batch)>;

/// The loss and the metrics that a model is trained and evaluated with.
struct Task {
  BatchFunction loss;
  /// Named metrics, which evaluation averages over the samples.
  std::vector<std::pair<std::string, BatchFunction>> metrics{};
  /// The loss for evaluation. The default is `loss`.
  BatchFunction test_loss{};
  /// Runs the model. By default the model is called as an `nn::Module` on the batch's first tensor.
  std::function<Tensor(const data::Batch& batch)> forward{};
  /// Returns the number of terms that the loss averages, as a scalar. Set it if that is not the number of samples, as
  /// with padded tokens. Micro-batches and ranks are weighted by it.
  std::function<Tensor(const data::Batch& batch)> loss_terms{};
  /// Runs the model during evaluation. The default is `forward`.
  std::function<Tensor(const data::Batch& batch)> test_forward{};
  /// Picks the side inputs of an `nn::Segmented` model from a batch. Unlike `forward`, it works in a pipeline.
  std::function<std::vector<Tensor>(const data::Batch& batch)> side_inputs{};
  /// Named metrics that are functions of the whole evaluation's mean loss, such as perplexity.
  std::vector<std::pair<std::string, std::function<double(double loss)>>> loss_metrics{};
  /// The coefficient of `nn::BalanceLoss`, which is added to the loss in training only.
  double balance_loss = 0;
  /// Returns a bool for each token, which is false for padding. The balance loss leaves those out.
  std::function<Tensor(const data::Batch& batch)> token_mask{};
};

enum class TestViews : uint8_t {
  one,
  mirrored,  ///< The image and its mirror image.
  shifted,   ///< Those two at double weight, and both again shifted one pixel up-left and one pixel down-right.
};

/// Test-time augmentation: averages a model's outputs over views of [N, C, H, W] images. Shifts use reflection padding.
Tensor mean_over_views(const std::function<Tensor(const Tensor&)>& model, const Tensor& images, TestViews views);

/// Returns a metric: the fraction of samples whose class, in the batch's second tensor, is among the `k` largest
/// outputs. Samples labelled -100 are ignored, as in `cross_entropy`.
BatchFunction top_k_accuracy(int64_t k);

/// Returns a task with cross-entropy loss and the metrics top1 and top5. Evaluation does not smooth the labels.
Task classification(double label_smoothing = 0);

/// Returns the task of predicting the next token with an `nn::CausalLM`. Batches hold tokens, labels and, if documents
/// are packed, positions, each i64 [B, L]. The loss is the mean over the labels of the global batch that are not -100,
/// and the metric `perplexity` is its exponential. The model computes the loss itself, so that it need not hold the
/// logits: a loop of your own must pass the task's `loss_terms` and `side_inputs` in `dist::PassOptions`.
///
/// Its `token_mask` takes for padding the documents that follow a sample's last label or, without positions, the
/// tokens.
Task language_modeling();

}  // namespace tessera::train
