#include "autograd/ops/loss.h"

#include <cmath>

#include "autograd/engine/label_mean.h"
#include "autograd/ops/activation.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/loss_support.h"
#include "autograd/ops/normalization.h"
#include "autograd/ops/support.h"

namespace tessera {

using namespace detail;

namespace {

using Rule = op::CrossEntropyRule;

/// Checks the arguments of an elementwise loss, and gives the type to compute it in.
DType loss_type(std::string_view op, const Tensor& input, const Tensor& target) {
  const DType dtype = promote_types(floating_array(op, input).dtype(), floating_array(op, target).dtype());
  require_same_device(op, {input, target});
  if (input.shape() != target.shape()) {
    fail("{}: input {} and target {} must have one shape; reshape or expand one of them", op, input.shape(),
         target.shape());
  }
  return compute_type(dtype);
}

Rule::Reduction rule_for(Reduction reduction) {
  if (reduction == Reduction::none) return Rule::Reduction::none;
  return reduction == Reduction::mean ? Rule::Reduction::mean : Rule::Reduction::sum;
}

/// What op::CrossEntropyGrad computes, in operations that can be differentiated.
Tensor composed_logits_grad(const Tensor& grad, const Tensor& rows, const Tensor& labels, const Tensor& counted,
                            const Rule& rule) {
  const DType wide = compute_type(rows.dtype());
  const int64_t classes = rows.size(1);
  const Tensor column = labels.unsqueeze(1);
  const Tensor counts = column != rule.ignore_index;
  const Tensor is_label = (arange(classes, {.device = rows.device()}) == column).to(wide);
  const Tensor wanted = is_label * (1 - rule.label_smoothing) + rule.label_smoothing / static_cast<double>(classes);
  Tensor weights = where(counts, grad.reshape({grad.numel(), 1}), 0);
  if (rule.reduction == Rule::Reduction::mean) weights = weights / maximum(counted, 1);
  // The logits of an ignored row need not be finite.
  return (softmax(where(counts, rows.to(wide), 0), 1) - wanted) * weights;
}

Tensor class_cross_entropy(const Tensor& logits, const Tensor& target, int class_dim,
                           const CrossEntropyOptions& options) {
  const Array& input = array_of(logits);
  if (target.dtype() == DType::boolean || target.shape() != with_erased(input.shape(), class_dim)) {
    fail("cross_entropy: {} targets of shape {} do not fit logits {}; classes must be integers of shape {}",
         target.dtype(), target.shape(), input.shape(), with_erased(input.shape(), class_dim));
  }
  Shape order;
  for (int dim = 0; dim < input.rank(); ++dim) {
    if (dim != class_dim) order.push_back(dim);
  }
  order.push_back(class_dim);
  const Tensor by_row =
      class_dim == input.rank() - 1 ? logits : logits.permute(std::vector<int64_t>(order.begin(), order.end()));

  const int64_t count = target.numel();
  const DType wide = compute_type(input.dtype());
  const Array rows = reshape(contiguous(array_of(by_row)), {count, input.size(class_dim)});
  const Array labels = reshape(contiguous(array_of(target), DType::i64), {count});
  const bool per_row = options.reduction == Reduction::none;
  const Array loss = Array::empty(per_row ? Shape{count} : Shape{}, wide, input.device());
  const Array logsumexp = Array::empty({count, 2}, wide, input.device());
  const Array counted = Array::empty({}, wide, input.device());
  const Rule rule{rule_for(options.reduction), options.ignore_index, options.label_smoothing};
  if (count > 0) {
    launch(op::CrossEntropy{
        .rule = rule, .logits = rows, .labels = labels, .loss = loss, .logsumexp = logsumexp, .count = counted});
  } else {
    fill(loss, options.reduction == Reduction::mean ? std::nan("") : 0.0);
  }

  enum class Saved : uint8_t { rows, labels, logsumexp, counted };
  return record("cross_entropy", {by_row}, per_row ? reshape(loss, target.shape()) : loss,
                {rows, labels, logsumexp, counted},
                [rule, loss_shape = loss.shape(), shape = by_row.shape()](Backward& pass) {
                  const Array scores = pass.saved(Saved::rows);
                  if (pass.creates_graph()) {
                    const Tensor by_class = pass.input(reshape(scores, shape)).reshape(scores.shape());
                    return pass.set(composed_logits_grad(pass.grad_tensor(), by_class, wrap(pass.saved(Saved::labels)),
                                                         wrap(pass.saved(Saved::counted)), rule)
                                        .reshape(shape));
                  }
                  const Array grad = Array::empty(scores.shape(), scores.dtype(), scores.device());
                  if (grad.numel() > 0) {
                    launch(op::CrossEntropyGrad{.rule = rule,
                                                .dloss = reshape(contiguous(pass.grad()), loss_shape),
                                                .logits = scores,
                                                .labels = pass.saved(Saved::labels),
                                                .logsumexp = pass.saved(Saved::logsumexp),
                                                .count = pass.saved(Saved::counted),
                                                .dlogits = grad});
                  }
                  pass.set(reshape(grad, shape));
                });
}

/// The classes' weights, shaped to multiply the logits.
Tensor along_classes(const Tensor& weight, const Tensor& logits, int class_dim) {
  return weight.to(compute_type(logits.dtype()))
      .reshape(with_size(filled_shape(logits.dim(), 1), class_dim, weight.numel()));
}

/// With nothing to count the mean is NaN, and its gradient must still be zeros.
Tensor mean_by_weight(const Tensor& losses, const Tensor& weights) {
  const Tensor total = weights.sum();
  return where(total != 0, losses.sum() / where(total != 0, total, 1), std::nan(""));
}

Tensor weighted_cross_entropy(const Tensor& logits, const Tensor& target, int class_dim,
                              const CrossEntropyOptions& options) {
  const Tensor plain = class_cross_entropy(logits, target, class_dim,
                                           {.ignore_index = options.ignore_index, .reduction = Reduction::none});
  const Tensor labels = target.to(DType::i64);
  const Tensor counts = labels != options.ignore_index;
  const int64_t classes = logits.size(class_dim);
  const Tensor weight = along_classes(options.weight, logits, class_dim);
  // The kernel has reported any label that is out of range.
  const Tensor picked = weight.flatten().index_select(0, clamp(labels, 0, classes - 1).flatten());
  const Tensor weights = where(counts, picked.reshape(labels.shape()), 0);

  Tensor losses = plain * weights;
  if (const double smoothing = options.label_smoothing; smoothing > 0) {
    const Tensor spread = -(weight * log_softmax(logits.to(weight.dtype()), class_dim)).mean(class_dim);
    losses = losses * (1 - smoothing) + where(counts, spread, 0) * smoothing;
  }
  return options.reduction == Reduction::mean ? mean_by_weight(losses, weights) : reduced(losses, options.reduction);
}

Tensor soft_cross_entropy(const Tensor& logits, const Tensor& target, int class_dim,
                          const CrossEntropyOptions& options) {
  if (target.shape() != logits.shape()) {
    fail(
        "cross_entropy: {} targets of shape {} do not fit logits {}; probabilities must have the logits' shape, and "
        "classes must be integers",
        target.dtype(), target.shape(), logits.shape());
  }
  const DType dtype = loss_type("cross_entropy", logits, target);
  Tensor weights = target.to(dtype);
  if (const double smoothing = options.label_smoothing; smoothing > 0) {
    weights = weights * (1 - smoothing) + smoothing / static_cast<double>(logits.size(class_dim));
  }
  if (options.weight.defined()) weights = weights * along_classes(options.weight, logits, class_dim);
  return reduced(-(weights * log_softmax(logits.to(dtype), class_dim)).sum(class_dim), options.reduction);
}

/// LossOptions holds its tensors in optionals so that it can be constexpr.
Tensor given(const std::optional<Tensor>& weight) { return weight.value_or(Tensor()); }

Tensor weighted_distance(std::string_view op, const Tensor& losses, const LossOptions& options) {
  if (given(options.pos_weight).defined()) fail("{}: pos_weight applies only to binary_cross_entropy_with_logits", op);
  const Tensor terms = weighted_terms(op, losses, given(options.weight));
  if (!given(options.weight).defined() || options.reduction != Reduction::mean)
    return reduced(terms, options.reduction);
  return terms.sum() / given(options.weight).to(terms.dtype()).expand(terms.shape()).sum();
}

Tensor smoothed_distance(std::string_view op, const Tensor& input, const Tensor& target, double beta) {
  const DType dtype = loss_type(op, input, target);
  const Tensor difference = input.to(dtype) - target.to(dtype);
  Tensor distance = abs(difference);
  if (beta == 0) return distance;
  const Tensor is_near = distance < beta;
  return where(is_near, square(where(is_near, difference, 0)) / (2 * beta), distance - beta / 2);
}

Tensor picked_likelihoods(const Tensor& input, const Tensor& labels, int class_dim, const NLLLossOptions& options) {
  const TensorOptions wide{.dtype = compute_type(input.dtype()), .device = input.device()};
  const int64_t classes = input.size(class_dim);
  const Tensor counts = labels != options.ignore_index;
  const Tensor chosen = where(counts, labels, 0);
  // This look-up reports a label that is out of range.
  const Tensor table = options.weight.defined() ? options.weight.detach().to(*wide.dtype) : ones({classes}, wide);
  const Tensor found = empty({labels.numel()}, wide);
  if (found.numel() > 0) {
    launch(op::Gather{.subject = "nll_loss: label",
                      .source = array_of(table),
                      .index = array_of(chosen.flatten()),
                      .out = array_of(found)});
  }
  const Tensor weights = where(counts, found.view(labels.shape()), 0);
  const Tensor picked = input.gather(class_dim, clamp(chosen, 0, classes - 1).unsqueeze(class_dim)).squeeze(class_dim);
  const Tensor losses = where(counts, -picked.to(*wide.dtype) * weights, 0);
  return options.reduction == Reduction::mean ? mean_by_weight(losses, weights) : reduced(losses, options.reduction);
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& target, const CrossEntropyOptions& options) {
  const Array& input = floating_array("cross_entropy", logits);
  const DType target_type = array_of(target, "cross_entropy").dtype();
  require_same_device("cross_entropy", {logits, target, options.weight});
  require_probability("cross_entropy", "label_smoothing", options.label_smoothing);
  const int class_dim = input.rank() > 1 ? 1 : 0;
  if (input.rank() == 0 || input.size(class_dim) == 0) {
    fail("cross_entropy: the logits have shape {}; they must be [N, C, ...] or [C], with C above 0", input.shape());
  }
  const Tensor& weight = options.weight;
  if (weight.defined() && floating_array("cross_entropy", weight).shape() != Shape{input.size(class_dim)}) {
    fail("cross_entropy: weight {} does not fit logits {}; it must be [{}]", weight.shape(), input.shape(),
         input.size(class_dim));
  }
  if (is_floating_point(target_type)) return soft_cross_entropy(logits, target, class_dim, options);
  const auto loss = [&] {
    return weight.defined() ? weighted_cross_entropy(logits, target, class_dim, options)
                            : class_cross_entropy(logits, target, class_dim, options);
  };
  if (options.reduction != Reduction::mean) return loss();
  return label_mean("cross_entropy", target, {options.ignore_index, weight}, loss);
}

Tensor mse_loss(const Tensor& input, const Tensor& target, const LossOptions& options) {
  const DType dtype = loss_type("mse_loss", input, target);
  const Array& a = array_of(input);
  const Array& b = array_of(target);
  enum class Input : uint8_t { input, target };
  enum class Saved : uint8_t { input, target };
  const Tensor losses =
      record("mse_loss", {input, target}, map(Fn::squared_difference, {a, b}, dtype), {a, b}, [](Backward& pass) {
        const Array x = pass.saved(Saved::input);
        const Array y = pass.saved(Saved::target);
        if (pass.creates_graph()) {
          const Tensor difference = pass.input(Input::input, x).to(pass.grad().dtype()) - pass.input(Input::target, y);
          const Tensor grad = 2 * pass.grad_tensor() * difference;
          pass.set(Input::input, grad);
          if (pass.needs(Input::target)) pass.set(Input::target, -grad);
          return;
        }
        if (pass.needs(Input::input)) pass.set(Input::input, map(Fn::scaled_difference, {pass.grad(), x, y, 2}));
        if (pass.needs(Input::target)) pass.set(Input::target, map(Fn::scaled_difference, {pass.grad(), y, x, 2}));
      });
  return weighted_distance("mse_loss", losses, options);
}

Tensor l1_loss(const Tensor& input, const Tensor& target, const LossOptions& options) {
  const DType dtype = loss_type("l1_loss", input, target);
  return weighted_distance("l1_loss", abs(input.to(dtype) - target.to(dtype)), options);
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target, const LossOptions& options) {
  constexpr std::string_view op = "binary_cross_entropy_with_logits";
  const DType dtype = loss_type(op, logits, target);
  if (given(options.pos_weight).defined()) {
    const Tensor x = logits.to(dtype);
    const Tensor y = target.to(dtype);
    const Tensor losses = (y - 1) * logsigmoid(-x) - weighted_terms(op, y, given(options.pos_weight)) * logsigmoid(x);
    return reduced(weighted_terms(op, losses, given(options.weight)), options.reduction);
  }
  const Array& a = array_of(logits);
  const Array& b = array_of(target);
  enum class Input : uint8_t { logits, target };
  enum class Saved : uint8_t { logits, target };
  const Tensor losses =
      record(op, {logits, target}, map(Fn::bce_with_logits, {a, b}, dtype), {a, b}, [](Backward& pass) {
        const Array x = pass.saved(Saved::logits);
        const Array y = pass.saved(Saved::target);
        if (pass.creates_graph()) {
          const Tensor grad = pass.grad_tensor();
          const Tensor wide = pass.input(Input::logits, x).to(grad.dtype());
          if (pass.needs(Input::logits)) pass.set(Input::logits, grad * (sigmoid(wide) - pass.input(Input::target, y)));
          if (pass.needs(Input::target)) pass.set(Input::target, -grad * wide);
          return;
        }
        if (pass.needs(Input::logits)) pass.set(Input::logits, map(Fn::bce_with_logits_grad, {pass.grad(), x, y}));
        if (pass.needs(Input::target)) pass.set(Input::target, map(Fn::scaled_difference, {pass.grad(), 0, x, 1}));
      });
  return reduced(weighted_terms(op, losses, given(options.weight)), options.reduction);
}

Tensor smooth_l1_loss(const Tensor& input, const Tensor& target, const SmoothL1LossOptions& options) {
  const double beta = require_non_negative("smooth_l1_loss", "beta", options.beta);
  return reduced(smoothed_distance("smooth_l1_loss", input, target, beta), options.reduction);
}

Tensor huber_loss(const Tensor& input, const Tensor& target, const HuberLossOptions& options) {
  const double delta = require_positive("huber_loss", "delta", options.delta);
  return reduced(smoothed_distance("huber_loss", input, target, delta) * delta, options.reduction);
}

Tensor nll_loss(const Tensor& input, const Tensor& target, const NLLLossOptions& options) {
  const Shape shape = floating_array("nll_loss", input).shape();
  const DType target_type = array_of(target, "nll_loss").dtype();
  require_same_device("nll_loss", {input, target, options.weight});
  const int class_dim = shape.size() > 1 ? 1 : 0;
  if (shape.empty() || shape[class_dim] == 0) {
    fail("nll_loss: the input has shape {}; it must be [N, C, ...] or [C], with C above 0", shape);
  }
  if (is_floating_point(target_type) || target_type == DType::boolean ||
      target.shape() != with_erased(shape, class_dim)) {
    fail("nll_loss: {} targets of shape {} do not fit input {}; classes must be integers of shape {}", target_type,
         target.shape(), shape, with_erased(shape, class_dim));
  }
  if (options.weight.defined() && floating_array("nll_loss", options.weight).shape() != Shape{shape[class_dim]}) {
    fail("nll_loss: weight {} does not fit input {}; it must be [{}]", options.weight.shape(), shape, shape[class_dim]);
  }
  const auto loss = [&] { return picked_likelihoods(input, target.to(DType::i64), class_dim, options); };
  if (options.reduction != Reduction::mean) return loss();
  return label_mean("nll_loss", target, {options.ignore_index, options.weight}, loss);
}

Tensor kl_div(const Tensor& input, const Tensor& target, const KLDivOptions& options) {
  const DType dtype = loss_type("kl_div", input, target);
  const Tensor x = input.to(dtype);
  const Tensor y = target.to(dtype);
  Tensor losses = options.log_target ? exp(y) * (y - x) : y * (log(where(y == 0, 1, y)) - x);
  if (options.reduction == KLDivReduction::none) return losses;
  if (options.reduction == KLDivReduction::mean) return losses.mean();
  return options.reduction == KLDivReduction::batchmean && x.dim() > 0 ? losses.sum() / x.size(0) : losses.sum();
}

}  // namespace tessera
