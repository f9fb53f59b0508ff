#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "../../data/batch.h"

namespace tessera::train {

/// The mean of something over a batch, as a scalar. It should not read tensors on the host.
using BatchFunction = std::function<Tensor(const Tensor& output, const data::Batch& batch)>;

/// What a model is trained and scored on.
struct Task {
  BatchFunction loss;
  /// Averaged over the samples in evaluation.
  std::vector<std::pair<std::string, BatchFunction>> metrics{};
  /// Evaluation's loss, if it is not `loss`.
  BatchFunction test_loss{};
  /// Runs the model. Unset, the model is an `nn::Module` and is called with the batch's first tensor.
  std::function<Tensor(const data::Batch& batch)> forward{};
  /// How many terms the loss averages, as a scalar, where that is not the number of samples: the tokens that are not
  /// padding, say. Parts of a batch are weighted by it.
  std::function<Tensor(const data::Batch& batch)> loss_terms{};
  /// Evaluation's way to run the model, if it is not `forward`.
  std::function<Tensor(const data::Batch& batch)> test_forward{};
};

enum class TestViews : uint8_t {
  one,
  mirrored,  ///< The image and its mirror image.
  shifted,   ///< Those two at double weight, and the same of the image moved a pixel up and left, and down and right.
};

/// Test-time augmentation: the mean of a model's outputs over views of [N, C, H, W] images. Shifts reflect the edge.
Tensor mean_over_views(const std::function<Tensor(const Tensor&)>& model, const Tensor& images, TestViews views);

/// The share of samples whose class, in the batch's second tensor, is among the `k` largest outputs. Samples labelled
/// -100 are left out, as `cross_entropy` leaves them out.
BatchFunction top_k_accuracy(int64_t k);

/// Cross-entropy, with the metrics top1 and top5. Evaluation does not smooth the labels.
Task classification(double label_smoothing = 0);

}  // namespace tessera::train
