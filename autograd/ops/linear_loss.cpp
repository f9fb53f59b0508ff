// A chunk takes three matrix products: its logits, and its parts of the input's and the weight's gradients. The last
// two need the chunk's logits, so there are two ways to get them:
//
// - Early. The gradient of a sum is known up to a factor, so forward computes it and backward only scales it. The
//   weight's gradient then has memory of its own until backward.
// - Late. Backward computes the logits again, which is a fourth product, and adds straight to the weight's gradient.
//
// The early gradients are used up by the first backward pass. Any further one takes the late way.

#include "autograd/ops/linear_loss.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "autograd/engine/label_mean.h"
#include "autograd/engine/sequence_split.h"
#include "autograd/modes.h"
#include "autograd/ops/join.h"
#include "autograd/ops/linear.h"
#include "autograd/ops/linear_loss_chunks.h"
#include "autograd/ops/loss_support.h"
#include "autograd/ops/support.h"
#include "autograd/recompute.h"
#include "core/dispatch/context.h"

namespace tessera {

using namespace detail;

namespace {

constexpr int64_t mebibyte = int64_t{1} << 20;

int64_t rows_per_chunk(int64_t rows, int64_t classes, const LinearCrossEntropyOptions& options) {
  if (options.batch_chunk_size) return *options.batch_chunk_size;
  // Smaller chunks than this would slow the products down, and save little.
  const int64_t wanted = std::max({rows / 20, 32 * mebibyte / (classes * int64_t{sizeof(float)}), int64_t{16}});
  // Equal chunks, since a short last one would read the whole weight for little work.
  const auto parts = [](int64_t count, int64_t size) { return std::max<int64_t>((count + size - 1) / size, 1); };
  return parts(rows, 16 * parts(rows, wanted - wanted % 16)) * 16;
}

/// Whether to keep a weight's gradient until backward: if it is small beside the logits, or if it is small outright
/// and no larger than the logits and their gradient together, which is what the unchunked loss holds.
bool can_hold_weight_gradient(int64_t rows, const Shape& weight) {
  const int64_t width = weight[1];
  return 8 * width <= rows || (width <= 2 * rows && weight.numel() * int64_t{sizeof(float)} <= 256 * mebibyte);
}

/// The largest gradient that a row's loss is given. No slope exceeds 1, and most are near 1 / classes, so f16 needs
/// the top of its range whatever the loss scale is. The products' results are f32, and are scaled back.
double headroom_of(DType dtype) { return dtype == DType::f16 ? 32768 : 1; }

/// The gradients that are wanted, in the compute type.
struct HeadGradients {
  Array rows{};
  Array weight{};
  Array bias{};
  bool adds_to_weight = false;  ///< `weight` already holds a gradient.
};

/// A head's operands, in the dtype of the products and without any padding.
class ChunkedHead {
 public:
  ChunkedHead(const RowCrossEntropy& row_loss, DType dtype, const Array& rows, const Array& weight, const Array& bias,
              Array labels)
      : row_loss_(row_loss),
        classes_(row_loss.own_classes()),
        rows_(cast(rows, dtype)),
        weight_(cast(weight, dtype).narrow(0, 0, classes_)),
        bias_(bias.defined() ? cast(bias, dtype).narrow(0, 0, classes_) : Array()),
        labels_(std::move(labels)) {}

  HeadGradients new_gradients(bool of_rows, const Array& weight, const Array& bias) const {
    const DType wide = compute_type(rows_.dtype());
    return {.rows = of_rows ? Array::empty(rows_.shape(), wide, rows_.device()) : Array(),
            .weight = weight.defined() ? Array::empty(weight.shape(), wide, rows_.device()) : Array(),
            .bias = bias.defined() ? full_array(bias.shape(), 0, wide, rows_.device()) : Array()};
  }

  /// If `losses` is defined it writes that and `logsumexp`, and otherwise it reads `logsumexp`. If `dloss` is defined
  /// it writes `grads`.
  void run(int64_t chunk_rows, const Array& logsumexp, const Array& losses, const Array& dloss,
           const HeadGradients& grads) const {
    if (grads.weight.defined() && !grads.adds_to_weight) {
      fill(grads.weight.narrow(0, classes_, grads.weight.size(0) - classes_), 0);
    }
    for (int64_t start = 0; start < rows_.size(0); start += chunk_rows) {
      const int64_t count = std::min(chunk_rows, rows_.size(0) - start);
      const auto part = [&](const Array& whole) { return whole.narrow(0, start, count); };
      const RowCrossEntropy::Chunk chunk{.logits = Array::empty({count, classes_}, rows_.dtype(), rows_.device()),
                                         .labels = part(labels_),
                                         .logsumexp = part(logsumexp)};
      matmul_into(chunk.logits, part(rows_), weight_.transpose(0, 1), bias_);
      if (losses.defined()) row_loss_.forward(chunk, part(losses));
      if (!dloss.defined()) continue;

      const Array dlogits = Array::empty_like(chunk.logits);
      row_loss_.backward(chunk, part(dloss), dlogits);
      if (grads.rows.defined()) matmul_into(part(grads.rows), dlogits, weight_);
      if (grads.weight.defined()) {
        matmul_into(grads.weight.narrow(0, 0, classes_), dlogits.transpose(0, 1), part(rows_), {},
                    grads.adds_to_weight || start > 0);
      }
      if (grads.bias.defined()) {
        const Array sum = grads.bias.narrow(0, 0, classes_);
        map_into(sum, Fn::add, {sum, sum_to(dlogits, {classes_}, sum.dtype())});
      }
    }
  }

 private:
  const RowCrossEntropy& row_loss_;
  int64_t classes_;
  Array rows_;
  Array weight_;
  Array bias_;
  Array labels_;
};

/// The backward function of the rows' losses, or of their sum.
struct LinearLossBackward {
  enum class Input : uint8_t { rows, weight, bias };
  enum class Saved : uint8_t { rows, weight, bias, labels, logsumexp };

  std::shared_ptr<const RowCrossEntropy> row_loss;
  DType dtype;
  int64_t chunk_rows;
  /// Of the sum times the headroom. They are not saved arrays, because backward edits them and gives them away.
  std::shared_ptr<std::optional<HeadGradients>> early;

  void operator()(Backward& pass) const {
    std::optional<HeadGradients> grads = std::exchange(*early, std::nullopt);
    if (pass.creates_graph()) return composed(pass);
    if (!grads) return compute_late(pass);
    pass_on(pass, *std::move(grads), map(Fn::div, {pass.grad(), headroom_of(dtype)}));
  }

  /// The arrays are scaled in place, and a leaf with no gradient yet takes its own over.
  static void pass_on(Backward& pass, HeadGradients grads, const Array& factor) {
    const auto set = [&](Input input, Array grad) {
      if (!grad.defined() || !pass.needs(input)) return;
      if (factor.defined()) map_into(grad, Fn::mul, {grad, factor});
      pass.set(input, std::move(grad));
    };
    set(Input::rows, std::move(grads.rows));
    set(Input::weight, std::move(grads.weight));
    set(Input::bias, std::move(grads.bias));
  }

  void compute_late(Backward& pass) const {
    const Array weight = pass.saved(Saved::weight);
    const Array bias = pass.saved(Saved::bias);
    const Array labels = pass.saved(Saved::labels);
    const ChunkedHead head(*row_loss, dtype, pass.saved(Saved::rows), weight, bias, labels);

    Array dloss = contiguous(pass.grad().expand(labels.shape()));
    Array factor;
    if (headroom_of(dtype) != 1) {
      const Tensor largest = wrap(dloss).abs().amax(0);
      factor = map(Fn::maximum, {array_of(largest / headroom_of(dtype)), std::numeric_limits<float>::min()});
      dloss = map(Fn::div, {dloss, factor});
    }
    const bool needs_weight = pass.needs(Input::weight);
    const auto own = needs_weight && !factor.defined() ? pass.destination(Input::weight) : std::nullopt;
    HeadGradients grads = head.new_gradients(pass.needs(Input::rows), keep_if(needs_weight && !own, weight),
                                             keep_if(pass.needs(Input::bias), bias));
    if (own) {
      grads.weight = reshape(own->grad, weight.shape());
      grads.adds_to_weight = own->accumulate;
    }
    head.run(chunk_rows, pass.saved(Saved::logsumexp), {}, dloss, grads);
    if (own) grads.weight = {};
    pass_on(pass, std::move(grads), factor);
  }

  void composed(Backward& pass) const {
    const Tensor labels = wrap(pass.saved(Saved::labels));
    const std::vector values{pass.saved(Saved::rows), pass.saved(Saved::weight), pass.saved(Saved::bias)};
    pass.set_composed(values, [&](const std::vector<Tensor>& inputs) {
      const auto operand = [&](Input place) {
        const Tensor& input = inputs[Position(place)];
        return input.defined() ? input.to(dtype) : input;
      };
      const Tensor logits = linear(operand(Input::rows), operand(Input::weight), operand(Input::bias));
      const Tensor losses = row_loss->composed(logits.narrow(1, 0, row_loss->own_classes()), labels);
      return std::vector{pass.grad().rank() == 0 ? losses.sum() : losses};
    });
  }
};

/// For `rows` [N, D] with N above 0, and labels [N]. Returns the rows' losses for `Reduction::none`, or else their sum.
Tensor row_losses_in_chunks(std::string_view op, const Tensor& rows, const Tensor& weight, const Array& labels,
                            const LinearCrossEntropyOptions& options, std::shared_ptr<const RowCrossEntropy> row_loss) {
  // The early gradient of the weight is a sum over tokens, which is no fault.
  const ScopedValue unchecked(sequence_split().checker, nullptr);
  const Tensor& bias = options.linear_bias;
  const DType dtype = product_type(op, {rows, weight, bias});
  const DType wide = compute_type(dtype);
  const int64_t count = rows.size(0);
  const int64_t chunk_rows = rows_per_chunk(count, weight.size(0), options);
  const bool per_row = options.reduction == Reduction::none;
  const ChunkedHead head(*row_loss, dtype, array_of(rows), array_of(weight), array_or_none(bias), labels);

  // A recomputation is there to keep nothing until backward.
  const bool is_early = !per_row && context().save_interceptor == nullptr &&
                        (tracks(weight) ? can_hold_weight_gradient(count, weight.shape()) : tracks(rows));
  auto early = std::make_shared<std::optional<HeadGradients>>();
  Array dloss;
  if (is_early) {
    *early = head.new_gradients(tracks(rows), keep_if(tracks(weight), array_of(weight)),
                                keep_if(tracks(bias), array_or_none(bias)));
    dloss = full_array({count}, headroom_of(dtype), wide, labels.device());
  }
  const Array losses = Array::empty({count}, wide, labels.device());
  const Array logsumexp = Array::empty({count, 2}, wide, labels.device());
  head.run(chunk_rows, logsumexp, losses, dloss, early->value_or(HeadGradients()));

  return record(op, {rows, weight, bias}, per_row ? losses : sum_to(losses, {}, wide),
                {array_of(rows), array_of(weight), array_or_none(bias), labels, logsumexp},
                LinearLossBackward{std::move(row_loss), dtype, chunk_rows, std::move(early)});
}

/// With nothing to count the mean is NaN, and its gradient must still be zeros.
Tensor mean_over_labels(std::string_view op, const Tensor& target, const LabelWeights& weights,
                        const std::function<Tensor()>& sum) {
  return label_mean(op, target, weights, [&] {
    const Tensor total = sum();
    const Tensor count = weights.total(target).to(total.dtype());
    return where(count != 0, total / where(count != 0, count, 1), std::nan(""));
  });
}

void require_class_indices(std::string_view op, const Tensor& input, const Tensor& target) {
  const Shape expected = with_erased(input.shape(), input.shape().size() - 1);
  if (is_floating_point(target.dtype()) || target.dtype() == DType::boolean || target.shape() != expected) {
    fail("{}: {} targets of shape {} do not fit input {}; classes must be integers of shape {}", op, target.dtype(),
         target.shape(), input.shape(), expected);
  }
}

/// For class weights and probabilities, which the kernel does not take: each chunk is computed again in backward.
Tensor recomputed_row_losses(const Tensor& input, const Tensor& weight, const Tensor& target,
                             const LinearCrossEntropyOptions& options) {
  const Shape shape = with_erased(input.shape(), input.shape().size() - 1);
  const int64_t count = shape.numel();
  const int64_t classes = weight.size(0);
  const int64_t chunk_rows = rows_per_chunk(count, classes, options);
  const std::vector<Tensor> rows = input.reshape({count, input.size(-1)}).split(chunk_rows);
  const std::vector<Tensor> targets =
      target.reshape(is_floating_point(target.dtype()) ? Shape{count, classes} : Shape{count}).split(chunk_rows);
  const auto chunk_losses = [weight, options](const std::vector<Tensor>& chunk) {
    return std::vector{cross_entropy(linear(chunk[0], weight, options.linear_bias), chunk[1],
                                     {options.ignore_index, Reduction::none, options.label_smoothing, options.weight})};
  };
  std::vector<Tensor> losses(rows.size());
  for (size_t index = 0; index < rows.size(); ++index) {
    losses[index] = recompute(chunk_losses, std::vector{rows[index], targets[index]})[0];
  }
  return cat(losses).reshape(shape);
}

}  // namespace

void RowCrossEntropy::forward(const Chunk& chunk, const Array& losses) const {
  launch(op::CrossEntropy{.rule = rule_,
                          .logits = chunk.logits,
                          .labels = chunk.labels,
                          .loss = losses,
                          .logsumexp = chunk.logsumexp,
                          .count = Array::empty({}, losses.dtype(), losses.device())});
}

void RowCrossEntropy::backward(const Chunk& chunk, const Array& dloss, const Array& dlogits) const {
  launch(op::CrossEntropyGrad{.rule = rule_,
                              .dloss = dloss,
                              .logits = chunk.logits,
                              .labels = chunk.labels,
                              .logsumexp = chunk.logsumexp,
                              .count = dloss.select(0, 0),  // Only a mean reads it.
                              .dlogits = dlogits});
}

Tensor RowCrossEntropy::composed(const Tensor& logits, const Tensor& labels) const {
  return cross_entropy(logits, labels, {rule_.ignore_index, Reduction::none, rule_.label_smoothing});
}

DType detail::check_linear_loss(std::string_view op, const Tensor& input, const Tensor& weight, const Tensor& target,
                                const LinearCrossEntropyOptions& options) {
  const Tensor& bias = options.linear_bias;
  impl_of(weight, op);
  impl_of(target, op);
  const DType dtype = product_type(op, {input, weight, bias});
  require_same_device(op, {input, target, options.weight});
  require_probability(op, "label_smoothing", options.label_smoothing);
  require_positive(op, "batch_chunk_size", options.batch_chunk_size.value_or(1));
  if (weight.dim() != 2 || weight.size(0) == 0) {
    fail("{}: linear_weight has shape {}; it must be [C, D], with C above 0", op, weight.shape());
  }
  if (input.dim() == 0 || input.size(-1) != weight.size(1)) {
    fail("{}: input {} does not fit linear_weight {}; the last input dimension must be {}", op, input.shape(),
         weight.shape(), weight.size(1));
  }
  if (bias.defined() && bias.shape() != Shape{weight.size(0)}) {
    fail("{}: linear_bias {} does not fit linear_weight {}; it must be [{}]", op, bias.shape(), weight.shape(),
         weight.size(0));
  }
  return dtype;
}

Tensor detail::chunked_linear_loss(std::string_view op, const Tensor& input, const Tensor& weight, const Tensor& target,
                                   const LinearCrossEntropyOptions& options,
                                   std::shared_ptr<const RowCrossEntropy> row_loss) {
  require_class_indices(op, input, target);
  const int64_t count = target.numel();
  const Tensor rows = input.reshape({count, input.size(-1)});
  const Array labels = reshape(contiguous(array_of(target), DType::i64), {count});
  const auto losses = [&] {
    if (count > 0) return row_losses_in_chunks(op, rows, weight, labels, options, row_loss);
    const Tensor logits = linear(rows, weight, options.linear_bias).narrow(1, 0, row_loss->own_classes());
    const Tensor none = row_loss->composed(logits, wrap(labels));
    return options.reduction == Reduction::none ? none : none.sum();
  };
  if (options.reduction == Reduction::mean) return mean_over_labels(op, target, {options.ignore_index}, losses);
  return options.reduction == Reduction::sum ? losses() : losses().reshape(target.shape());
}

Tensor detail::linear_loss(const Tensor& input, const Tensor& linear_weight, const Tensor& target,
                           const LinearCrossEntropyOptions& options) {
  constexpr std::string_view op = "linear_cross_entropy";
  check_linear_loss(op, input, linear_weight, target, options);
  const int64_t classes = linear_weight.size(0);
  const Tensor& weight = options.weight;
  if (weight.defined() && floating_array(op, weight).shape() != Shape{classes}) {
    fail("{}: weight {} does not fit linear_weight {}; it must be [{}]", op, weight.shape(), linear_weight.shape(),
         classes);
  }
  const auto recomputed = [&] { return recomputed_row_losses(input, linear_weight, target, options); };
  if (is_floating_point(target.dtype())) {
    if (const Shape logits = with_size(input.shape(), input.shape().size() - 1, classes); target.shape() != logits) {
      fail("{}: {} targets of shape {} do not fit; probabilities must have shape {}, and classes must be integers", op,
           target.dtype(), target.shape(), logits);
    }
    return reduced(recomputed(), options.reduction);
  }
  if (!weight.defined()) {
    return chunked_linear_loss(op, input, linear_weight, target, options,
                               std::make_shared<RowCrossEntropy>(classes, options));
  }
  require_class_indices(op, input, target);
  if (options.reduction != Reduction::mean) return reduced(recomputed(), options.reduction);
  return mean_over_labels(op, target, {options.ignore_index, weight}, [&] { return recomputed().sum(); });
}

}  // namespace tessera
