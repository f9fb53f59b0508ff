#include "distributed/vocabulary_loss.h"

#include "autograd/custom.h"
#include "autograd/engine/label_mean.h"
#include "autograd/modes.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/join.h"
#include "autograd/ops/support.h"
#include "distributed/tensor_parallel/exchange.h"

namespace tessera::dist {

using namespace detail;

namespace {

constexpr const char* name = "vocabulary_cross_entropy";

/// For logits [rows, this rank's classes] and labels [rows, 1]. Only three numbers a row travel between ranks.
Tensor row_losses(const Tensor& logits, const LocalIndices& labels, int64_t classes, double smoothing,
                  const ProcessGroup& group) {
  const DType wide = compute_type(logits.dtype());
  const double to_label = 1 - smoothing;
  const double to_each = smoothing / static_cast<double>(classes);
  enum class Saved : uint8_t { logits, largest, log_total, labels };
  const auto forward = [&](FunctionContext& saver) {
    const Tensor largest = logits.amax(1, true).to(wide);
    group.all_reduce(largest, ReduceOp::max);
    const Tensor shifted = logits - largest;
    Tensor expected = where(labels.is_here, shifted.gather(1, labels.index), 0) * to_label;
    if (smoothing > 0) expected += shifted.sum(1, true) * to_each;
    const Tensor sums = stack({exp(shifted).sum(1, true), expected});
    group.all_reduce(sums);
    const Tensor log_total = log(sums[0]);
    saver.save_for_backward({logits, largest, log_total, where(labels.is_here, labels.index, -1)});
    return log_total - sums[1];
  };
  const auto backward = [to_label, to_each, group](FunctionContext& saver, const Tensor& grad) {
    const auto saved = [&](Saved place) { return saver.saved_tensors()[Position(place)]; };
    const Tensor scores = saved(Saved::logits);
    const Tensor is_label = arange(scores.size(1), {.device = scores.device()}) == saved(Saved::labels);
    if (is_grad_enabled()) {
      // The total is computed again, since it depends on the logits. The shift cancels, so it counts as a constant.
      const Tensor terms = exp(scores - saved(Saved::largest).detach());
      const Tensor total = sum_gradient(sum_terms(terms.sum(1, true), {}, group), group);
      return std::vector{(terms / total - to_each - is_label.to(terms.dtype()) * to_label) * sum_gradient(grad, group)};
    }
    const Tensor excess = exp((scores - saved(Saved::largest)).sub_(saved(Saved::log_total))).sub_(to_each);
    return std::vector{excess.sub_(is_label, to_label).mul_(grad)};
  };
  return with_sharding(custom_op(name, {logits}, forward, backward), {});
}

}  // namespace

Tensor vocabulary_cross_entropy(const Tensor& logits, const Tensor& target, int64_t classes, const ProcessGroup& group,
                                const CrossEntropyOptions& options) {
  const Shape shape = floating_array(name, logits).shape();
  const Tensor labels = wrap(index_array(name, target));
  if (options.weight.defined()) fail("{}: it takes no class weights; gather the logits and use cross_entropy", name);
  require_same_device(name, {logits, target});
  require_probability(name, "label_smoothing", options.label_smoothing);
  if (classes < group.size()) fail("{}: {} classes are too few for {} ranks", name, classes, group.size());
  const Partition partition = Partition::balanced(classes, group.size());
  const int64_t own = partition.length(group.rank());
  if (shape != with_inserted(labels.shape(), static_cast<int>(labels.dim()), own)) {
    fail("{}: logits {} do not fit targets {}; they need one more dimension, with this rank's {} of the {} classes",
         name, shape, labels.shape(), own, classes);
  }

  const Tensor rows = logits.reshape({labels.numel(), own});
  const Tensor column = labels.reshape({labels.numel(), 1});
  if (group.size() == 1 || labels.numel() == 0) {
    const Tensor loss = with_sharding(cross_entropy(rows, column.squeeze(1), options), {});
    return options.reduction == Reduction::none ? loss.reshape(labels.shape()) : loss;
  }

  const Tensor counts = column != options.ignore_index;
  const LocalIndices local =
      local_indices("vocabulary_cross_entropy: target", where(counts, column, 0), partition, group.rank());
  const Tensor losses = where(counts, row_losses(rows, local, classes, options.label_smoothing, group), 0);
  if (options.reduction == Reduction::none) return losses.reshape(labels.shape());
  if (options.reduction == Reduction::sum) return losses.sum();
  return label_mean(name, labels, {options.ignore_index}, [&] { return losses.sum() / counts.sum(); });
}

}  // namespace tessera::dist
