#include "autograd/ops/margin_loss.h"

#include "autograd/ops/creation.h"
#include "autograd/ops/distance.h"
#include "autograd/ops/loss_support.h"
#include "autograd/ops/math_functions.h"

namespace tessera {

using namespace detail;

namespace {

/// max(0, x). Unlike `relu`, it passes no gradient at NaN.
Tensor hinge(const Tensor& x) { return where(x > 0, x, relu(x.detach())); }

}  // namespace

Tensor margin_ranking_loss(const Tensor& a, const Tensor& b, const Tensor& target, const MarginLossOptions& options) {
  const DType dtype = broadcast_loss_type("margin_ranking_loss", {a, b, target});
  const Tensor lead = target.to(dtype) * (a.to(dtype) - b.to(dtype));
  return reduced(hinge(options.margin.value_or(0) - lead), options.reduction);
}

Tensor hinge_embedding_loss(const Tensor& distance, const Tensor& target, const MarginLossOptions& options) {
  const Tensor x = distance.to(broadcast_loss_type("hinge_embedding_loss", {distance, target}));
  const Tensor shortfall = hinge(options.margin.value_or(1) - x);
  return reduced(where(target != 1, shortfall, 0) + where(target != -1, x, 0), options.reduction);
}

Tensor cosine_embedding_loss(const Tensor& a, const Tensor& b, const Tensor& target, const MarginLossOptions& options) {
  constexpr std::string_view op = "cosine_embedding_loss";
  constexpr double eps = 1e-12;
  const DType dtype = broadcast_loss_type(op, {a, b});
  if (array_of(target, op).rank() > 1 || a.dim() != target.dim() + 1 || b.dim() != a.dim()) {
    fail("{}: inputs {} and {} do not fit target {}; they must be [N, K] for [N], or [K] for a scalar", op, a.shape(),
         b.shape(), target.shape());
  }
  const Tensor x = a.to(dtype);
  const Tensor y = b.to(dtype);
  const Tensor cosine = (x * y).sum(-1) / sqrt((square(x).sum(-1) + eps) * (square(y).sum(-1) + eps));
  broadcast_loss_type(op, {cosine, target});
  const Tensor excess = hinge(cosine - options.margin.value_or(0));
  return reduced(where(target == 1, 1 - cosine, 0) + where(target == -1, excess, 0), options.reduction);
}

Tensor soft_margin_loss(const Tensor& input, const Tensor& target, const SoftMarginLossOptions& options) {
  constexpr std::string_view op = "soft_margin_loss";
  const DType dtype = broadcast_loss_type(op, {input, target});
  const Tensor terms = logaddexp(0, -(target.to(dtype) * input.to(dtype)));
  return reduced(weighted_terms(op, terms, options.weight), options.reduction);
}

Tensor multilabel_soft_margin_loss(const Tensor& logits, const Tensor& target, const SoftMarginLossOptions& options) {
  constexpr std::string_view op = "multilabel_soft_margin_loss";
  const DType dtype = broadcast_loss_type(op, {logits, target});
  existing_dim(op, -1, logits);
  const Tensor x = logits.to(dtype);
  const Tensor y = target.to(dtype);
  const Tensor terms = y * logaddexp(0, -x) + (1 - y) * logaddexp(0, x);
  return reduced(weighted_terms(op, terms, options.weight).mean(-1), options.reduction);
}

Tensor multi_margin_loss(const Tensor& scores, const Tensor& target, const MultiMarginLossOptions& options) {
  constexpr std::string_view op = "multi_margin_loss";
  const DType dtype = compute_type(floating_array(op, scores).dtype());
  const Tensor labels = wrap(index_array(op, target));
  require_same_device(op, {scores, target, options.weight});
  if (options.p != 1 && options.p != 2) fail("{}: p is {}; it must be 1 or 2", op, options.p);
  const int64_t count = scores.dim() == 2 ? scores.size(0) : 1;
  const int64_t classes = at_least_1d(scores).size(-1);
  if (scores.dim() > 2 || classes == 0 || target.dim() > 1 || target.numel() != count) {
    fail("{}: scores {} and target {} do not fit; they must be [N, C] and [N], with C above 0", op, scores.shape(),
         target.shape());
  }
  if (options.weight.defined() && (options.weight.dim() > 1 || options.weight.numel() != classes)) {
    fail("{}: weight {} does not fit scores {}; it must be [{}]", op, options.weight.shape(), scores.shape(), classes);
  }
  const Tensor rows = scores.to(dtype).reshape({count, classes});
  const Tensor column = labels.reshape({count, 1});
  const Tensor shortfall = relu(options.margin - rows.gather(1, column) + rows)
                               .masked_fill(column == arange(classes, {.device = scores.device()}), 0);
  Tensor losses = (options.p == 1 ? shortfall : square(shortfall)).mean(1);
  if (options.weight.defined()) losses = losses * options.weight.to(dtype).flatten().index_select(0, labels);
  return reduced(losses.reshape(target.shape()), options.reduction);
}

Tensor triplet_margin_loss(const Tensor& anchor, const Tensor& positive, const Tensor& negative,
                           const TripletMarginLossOptions& options) {
  constexpr std::string_view op = "triplet_margin_loss";
  const DType dtype = broadcast_loss_type(op, {anchor, positive, negative});
  require_positive(op, "margin", options.margin);
  const auto distance = [&](const Tensor& a, const Tensor& b) {
    return pairwise_distance(a.to(dtype), b.to(dtype), {.p = options.p, .eps = options.eps});
  };
  Tensor apart = distance(anchor, negative);
  if (options.swap) apart = minimum(apart, distance(positive, negative));
  return reduced(hinge(options.margin + distance(anchor, positive) - apart), options.reduction);
}

}  // namespace tessera
