#include "core/graph/fusions/batch_norm_tail.h"

#include "core/array/array_ops.h"
#include "core/dispatch/kernel_table.h"
#include "core/graph/fusions/patterns.h"
#include "core/ops/describe.h"

namespace tessera::detail {
namespace op {

namespace {

constexpr PoolGeometry halving{.kernel = 2, .stride = 2};

Array images_like(const Array& images) {
  return Array::empty_channels_last(images.shape(), images.dtype(), images.device());
}

/// The BatchNorm's output, from the statistics that it saved.
Array normalised_again(const Composer& parts, const BatchNormGrad& grad, const Array& bias) {
  const auto per_channel = [](const Array& values) { return values.unsqueeze(1).unsqueeze(2); };
  const Array scale = Array::empty_like(grad.rstd);
  grad.weight.defined() ? parts.map(scale, Fn::mul, {grad.rstd, grad.weight}) : parts.map(scale, Fn::copy, {grad.rstd});
  const Array centred = Array::empty_channels_last(grad.x.shape(), scale.dtype(), scale.device());
  parts.map(centred, Fn::sub, {grad.x, per_channel(grad.mean)});
  Array y = images_like(grad.x);
  parts.map(y, Fn::add_product, {bias.defined() ? per_channel(bias) : Array(), centred, per_channel(scale)});
  return y;
}

}  // namespace

TESSERA_DEFINE_OPERATION(BatchNormTail)
TESSERA_DEFINE_OPERATION(BatchNormTailGrad)

void BatchNormTail::compose(const Composer& parts) const {
  BatchNorm alone = norm;
  if (tail.pools) alone.y = images_like(norm.x);
  parts.run(alone);
  parts.map(alone.y, tail.activation, {alone.y});
  if (tail.pools) parts.run(Pool2d{.geometry = halving, .x = alone.y, .y = norm.y});
  if (residual.defined()) parts.map(norm.y, Fn::add, {norm.y, residual});
}

void BatchNormTailGrad::compose(const Composer& parts) const {
  const Array y = normalised_again(parts, grad, bias);
  const Array dresult = addend.defined() ? images_like(grad.dy) : Array(grad.dy);
  if (addend.defined()) parts.map(dresult, Fn::add, {grad.dy, addend});
  Array dactivated = dresult;
  if (tail.pools) {
    const Array activated = images_like(grad.x);
    const Array pooled = images_like(grad.dy);
    dactivated = images_like(grad.x);
    parts.map(activated, tail.activation, {y});
    parts.run(Pool2d{.geometry = halving, .x = activated, .y = pooled});
    parts.run(Pool2dGrad{.geometry = halving, .dy = dresult, .x = activated, .y = pooled, .dx = dactivated});
  }
  parts.map(y, slope_of(tail.activation).value_or(Fn::copy), {dactivated, y});
  BatchNormGrad alone = grad;
  alone.dy = y;
  parts.run(alone);
}

}  // namespace op

namespace graphs {

namespace {

/// A BatchNorm in training, and the activation that reads its output first.
struct ActivatedNorm {
  size_t norm_step;
  size_t activation_step;
  op::BatchNorm norm;
  Fn activation;
  Array activated;
};

std::optional<ActivatedNorm> activated_norm(const Dataflow& flow, std::optional<size_t> step) {
  const auto* norm = flow.as<op::BatchNorm>(step);
  if (norm == nullptr || !norm->training) return std::nullopt;
  const std::vector<size_t> readers = flow.readers(norm->y, *step);
  if (readers.empty() || readers.front() == flow.size()) return std::nullopt;
  const op::Map* map = flow.plain_map(readers.front());
  if (map == nullptr || !op::slope_of(map->fn) || !is_same_memory(map->a.array, norm->y) ||
      !flow.is_unchanged(norm->y, *step, readers.front())) {
    return std::nullopt;
  }
  return ActivatedNorm{*step, readers.front(), *norm, map->fn, laid_out_like(map->out, norm->y)};
}

/// Whether the gradient at `step`, and the slope before it, read exactly what the forward pass read and made.
bool can_recompute(const Dataflow& flow, const ActivatedNorm& forward, size_t slope_step, size_t step) {
  const auto holds = [&](const Array& array, const Array& made, size_t maker, size_t reader) {
    return is_same_memory(array, made) && flow.is_unchanged(made, maker, reader);
  };
  const op::BatchNorm& norm = forward.norm;
  const auto& grad = flow[step].op.get<op::BatchNormGrad>();
  const Array& saved = flow[slope_step].op.get<op::Map>().b.array;
  const bool is_own_slope =
      holds(saved, norm.y, forward.norm_step, slope_step) ||
      (forward.activation == Fn::relu && holds(saved, forward.activated, forward.activation_step, slope_step));
  const bool has_same_weight =
      norm.weight.defined() ? holds(grad.weight, norm.weight, forward.norm_step, step) : !grad.weight.defined();
  return is_own_slope && has_same_weight && flow.is_unchanged(norm.bias, forward.norm_step, step) &&
         holds(grad.x, norm.x, forward.norm_step, step);
}

}  // namespace

void fuse_batch_norm_tail(Dataflow& flow, size_t step) {
  const std::optional<ActivatedNorm> found = activated_norm(flow, step);
  if (!found || !flow.is_read_only_by(found->norm.y, step, {found->activation_step})) return;
  op::BatchNormTail fused{.tail = {.activation = found->activation}, .norm = found->norm};
  fused.norm.y = found->activated;
  std::vector<size_t> steps{step, found->activation_step};

  const std::optional<size_t> reader = sole_reader(flow, found->activated, found->activation_step);
  const auto* pool = flow.as<op::Pool2d>(reader);
  if (pool != nullptr && halves_by_maximum(pool->geometry, found->norm.y) && is_same_view(pool->x, found->activated)) {
    fused.tail.pools = true;
    fused.norm.y = pool->y;
    steps.push_back(*reader);
  }
  const std::optional<size_t> place = flow.merge(steps, fused);
  if (!place) return;

  if (const std::optional<Addition> add = addition_after(flow, fused.norm.y, *place)) {
    fused.residual = add->addend;
    fused.norm.y = add->sum;
    flow.merge({*place, add->step}, fused);
  }
}

void fuse_batch_norm_tail_grad(Dataflow& flow, size_t step) {
  const auto* grad = flow.as<op::BatchNormGrad>(step);
  if (grad == nullptr) return;
  const std::optional<ActivatedNorm> forward = activated_norm(flow, flow.writer(grad->mean, step));
  const std::optional<size_t> slope_step = flow.writer(grad->dy, step);
  const op::Map* slope = flow.plain_map(slope_step);
  if (!forward || slope == nullptr || slope->fn != op::slope_of(forward->activation) ||
      !can_recompute(flow, *forward, *slope_step, step) || !is_same_memory(slope->out, grad->dy) ||
      !flow.is_read_only_by(grad->dy, *slope_step, {step})) {
    return;
  }
  op::BatchNormTailGrad fused{.tail = {.activation = forward->activation}, .grad = *grad, .bias = forward->norm.bias};
  Array& dresult = fused.grad.dy;
  dresult = laid_out_like(slope->a.array, forward->norm.y);
  std::vector<size_t> steps{*slope_step, step};

  const std::optional<size_t> maker = flow.writer(dresult, *slope_step);
  const auto* pool = flow.as<op::Pool2dGrad>(maker);
  if (pool != nullptr && halves_by_maximum(pool->geometry, forward->norm.y) &&
      is_same_view(pool->x, forward->activated) &&
      flow.is_unchanged(forward->activated, forward->activation_step, *maker) && is_same_view(pool->dx, dresult) &&
      flow.is_read_only_by(dresult, *maker, {*slope_step})) {
    fused.tail.pools = true;
    dresult = pool->dy;
    steps.insert(steps.begin(), *maker);
  }
  const std::optional<size_t> place = flow.merge(steps, fused);
  if (!place) return;

  // Where the tail's result has two users, their gradients are added up for it.
  const std::optional<Addition> add = addition_before(flow, dresult, *place);
  if (add && flow.is_read_only_by(dresult, add->step, {*place})) {
    dresult = add->term;
    fused.addend = add->addend;
    flow.merge({add->step, *place}, fused);
  }
}

}  // namespace graphs
}  // namespace tessera::detail
