#include "tools/trainer/task.h"

#include <algorithm>
#include <cmath>

#include "autograd/engine/label_mean.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/elementwise.h"
#include "autograd/ops/join.h"
#include "autograd/ops/loss.h"
#include "core/errors/fail.h"
#include "tools/trainer/forward.h"

namespace tessera::train {
namespace {

using data::Batch;

struct CrossEntropy {
  Tensor operator()(const Tensor& output, const Batch& batch) const {
    return cross_entropy(output, batch[1], {.label_smoothing = label_smoothing});
  }

  double label_smoothing = 0;
};

struct TopKAccuracy {
  Tensor operator()(const Tensor& output, const Batch& batch) const {
    const Tensor& target = batch[1];
    if (output.dim() != 2 || target.shape() != Shape{output.size(0)}) {
      detail::fail("top_k_accuracy: the outputs are {} and the targets {}; they must be [N, C] and [N]", output.shape(),
                   target.shape());
    }
    const Tensor guesses = output.topk(std::min(k, output.size(1))).indices;
    const Tensor hits = (guesses == target.unsqueeze(1)).any(1).to(DType::f64).sum();
    const detail::LabelWeights counted{CrossEntropyOptions().ignore_index};
    return detail::label_mean("top_k_accuracy", target, counted, [&] { return hits / counted.total(target); });
  }

  int64_t k = 1;
};

void require_language_batch(const Batch& batch) {
  if (batch.tensors.size() == 2 || batch.tensors.size() == 3) return;
  detail::fail("language_modeling: the batch has {} tensors; it must hold tokens, labels and optionally positions",
               batch.tensors.size());
}

struct LabelsAndPositions {
  std::vector<Tensor> operator()(const Batch& batch) const {
    require_language_batch(batch);
    return {batch.tensors.begin() + 1, batch.tensors.end()};
  }
};

struct LabelCount {
  Tensor operator()(const Batch& batch) const {
    require_language_batch(batch);
    return (batch[1] != CrossEntropyOptions().ignore_index).sum();
  }
};

Tensor all_but_padding(const Batch& batch) {
  require_language_batch(batch);
  const Tensor& labels = batch[1];
  const Tensor places = arange(labels.size(-1), {.device = labels.device()});
  const Tensor last_label = where(labels != CrossEntropyOptions().ignore_index, places, -1).amax(-1, /*keepdim=*/true);
  return (batch.tensors.size() == 3 ? places - batch[2] : places) <= last_label;
}

struct ModelsOwnLoss {
  Tensor operator()(const Tensor& output, const Batch& /*batch*/) const {
    if (output.dim() == 0) return output;
    detail::fail(
        "language_modeling: the model returned {} and not its loss; it must be an nn::CausalLM that is given the "
        "task's side_inputs",
        output.shape());
  }
};

/// Whether `function` is empty or holds an `Own`.
template <class Own, class Function>
bool is_unset_or(const Function& function) {
  return !function || function.template target<Own>() != nullptr;
}

}  // namespace

Tensor mean_over_views(const std::function<Tensor(const Tensor&)>& model, const Tensor& images, TestViews views) {
  if (views == TestViews::one) return model(images);
  if (images.dim() != 4 || std::min(images.size(2), images.size(3)) < 2) {
    detail::fail("mean_over_views: the images are {}; they must be [N, C, H, W], of 2 by 2 pixels or more",
                 images.shape());
  }
  const auto both_ways = [&](const Tensor& view) {
    const Tensor output = model(view);
    return (output.to(detail::compute_type(output.dtype())) + model(view.flip(3))) / 2;
  };
  Tensor centre = both_ways(images);
  if (views == TestViews::mirrored) return centre;
  const Tensor padded = pad(images, {1, 1, 1, 1}, {.mode = PadMode::reflect});
  const Tensor down = both_ways(padded.slice(2, 0, -2).slice(3, 0, -2));
  return centre / 2 + (down + both_ways(padded.slice(2, 2).slice(3, 2))) / 4;
}

BatchFunction top_k_accuracy(int64_t k) {
  if (k < 1) detail::fail("top_k_accuracy: k is {}; it must be at least 1", k);
  return TopKAccuracy{k};
}

Task classification(double label_smoothing) {
  return {.loss = CrossEntropy{label_smoothing},
          .metrics = {{"top1", top_k_accuracy(1)}, {"top5", top_k_accuracy(5)}},
          .test_loss = CrossEntropy{}};
}

Task language_modeling() {
  return {.loss = ModelsOwnLoss{},
          .loss_terms = LabelCount{},
          .side_inputs = LabelsAndPositions{},
          .loss_metrics = {{"perplexity", [](double loss) { return std::exp(loss); }}},
          .token_mask = all_but_padding};
}

}  // namespace tessera::train

namespace tessera::detail {

Tensor MeanOverViews::operator()(const data::Batch& batch) const {
  return train::mean_over_views([this](const Tensor& view) { return (*model)(view); }, batch[0], views);
}

bool has_only_library_functions(const train::Task& task, const std::vector<train::BatchFunction>& functions) {
  using train::is_unset_or;
  if (!is_unset_or<train::LabelCount>(task.loss_terms) || !is_unset_or<MeanOverViews>(task.forward) ||
      !is_unset_or<train::LabelsAndPositions>(task.side_inputs)) {
    return false;
  }
  return std::ranges::all_of(functions, [](const train::BatchFunction& function) {
    return function.target<train::CrossEntropy>() != nullptr || function.target<train::TopKAccuracy>() != nullptr ||
           function.target<train::ModelsOwnLoss>() != nullptr;
  });
}

}  // namespace tessera::detail
