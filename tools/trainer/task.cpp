#include "tools/trainer/task.h"

#include <algorithm>

#include "autograd/ops/elementwise.h"
#include "autograd/ops/loss.h"
#include "core/fail.h"

namespace tessera::train {
namespace {

using data::Batch;

BatchFunction cross_entropy_loss(double label_smoothing) {
  return [label_smoothing](const Tensor& output, const Batch& batch) {
    return cross_entropy(output, batch[1], {.label_smoothing = label_smoothing});
  };
}

}  // namespace

BatchFunction top_k_accuracy(int64_t k) {
  if (k < 1) detail::fail("top_k_accuracy: k is {}; it must be at least 1", k);
  return [k](const Tensor& output, const Batch& batch) {
    const Tensor& target = batch[1];
    if (output.dim() != 2 || target.shape() != Shape{output.size(0)}) {
      detail::fail("top_k_accuracy: the outputs are {} and the targets {}; they must be [N, C] and [N]", output.shape(),
                   target.shape());
    }
    const Tensor guesses = output.topk(std::min(k, output.size(1))).indices;
    return (guesses == target.unsqueeze(1)).any(1).to(DType::f64).mean();
  };
}

Task classification(double label_smoothing) {
  return {.loss = cross_entropy_loss(label_smoothing),
          .metrics = {{"top1", top_k_accuracy(1)}, {"top5", top_k_accuracy(5)}},
          .test_loss = cross_entropy_loss(0)};
}

}  // namespace tessera::train
