#include "core/graph/fusions/relu_pool.h"

#include "core/array/array_ops.h"
#include "core/dispatch/kernel_table.h"
#include "core/graph/fusions/patterns.h"
#include "core/ops/describe.h"

namespace tessera::detail {
namespace op {

namespace {

/// The pixels at one place of every window.
Array corner_of(const Array& images, int place) {
  return images.narrow(2, place / 2, images.size(2) / 2, 2).narrow(3, place % 2, images.size(3) / 2, 2);
}

Array unpooled_like(const Array& pooled) {
  return Array::empty_channels_last({pooled.size(0), pooled.size(1), 2 * pooled.size(2), 2 * pooled.size(3)},
                                    pooled.dtype(), pooled.device());
}

}  // namespace

TESSERA_DEFINE_OPERATION(ReluPool)
TESSERA_DEFINE_OPERATION(ReluPoolGrad)
TESSERA_DEFINE_OPERATION(Conv2dReluPool)
TESSERA_DEFINE_OPERATION(Conv2dReluPoolWeightGrad)

void ReluPool::compose(const Composer& parts) const {
  const Array activated = unpooled_like(y);
  parts.map(activated, Fn::relu, {x});
  parts.run(Pool2d{.geometry = {.kernel = 2, .stride = 2}, .x = activated, .y = y});
  const Array condition = Array::empty_like(y);
  parts.map(winners, Fn::copy, {3});
  for (const int place : {2, 1, 0}) {
    parts.map(condition, Fn::eq_or_both_nan, {corner_of(activated, place), y});
    parts.map(winners, Fn::where, {condition, place, winners});
  }
  parts.map(condition, Fn::le, {y, 0});
  parts.map(winners, Fn::where, {condition, no_winner, winners});
}

void ReluPoolGrad::compose(const Composer& parts) const {
  const Array has_won = Array::empty_like(dy);
  for (const int place : {0, 1, 2, 3}) {
    parts.map(has_won, Fn::eq, {winners, place});
    parts.map(corner_of(dx, place), Fn::where, {has_won, dy, 0});
  }
}

void Conv2dReluPool::compose(const Composer& parts) const {
  Conv2d alone = conv;
  alone.y = unpooled_like(conv.y);
  parts.run(alone);
  parts.run(ReluPool{.x = Array(alone.y), .y = conv.y, .winners = winners});
}

void Conv2dReluPoolWeightGrad::compose(const Composer& parts) const {
  const Array unpooled = unpooled_like(grad.dy);
  parts.run(ReluPoolGrad{.dy = grad.dy, .winners = winners, .dx = unpooled});
  Conv2dWeightGrad alone = grad;
  alone.dy = unpooled;
  parts.run(alone);
}

}  // namespace op

namespace graphs {

namespace {

/// With more channels, the arithmetic hides the pass over memory that fusing would save.
bool has_few_channels(const Array& images) { return images.size(1) < 16; }

}  // namespace

void fuse_conv_relu_pool(Dataflow& flow, size_t step) {
  const auto* pool = flow.as<op::ReluPool>(step);
  if (pool == nullptr) return;
  const std::optional<size_t> maker = flow.writer(pool->x, step);
  const auto* conv = flow.as<op::Conv2d>(maker);
  if (conv == nullptr || !has_few_channels(conv->x) || !is_same_view(conv->y, pool->x) ||
      !flow.is_read_only_by(pool->x, *maker, {step})) {
    return;
  }
  op::Conv2dReluPool fused{.conv = *conv, .winners = pool->winners};
  fused.conv.y = pool->y;
  flow.merge({*maker, step}, fused);
}

void fuse_conv_relu_pool_weight_grad(Dataflow& flow, size_t step) {
  const auto* grad = flow.as<op::Conv2dWeightGrad>(step);
  if (grad == nullptr || !has_few_channels(grad->x)) return;
  const std::optional<size_t> maker = flow.writer(grad->dy, step);
  const auto* pool = flow.as<op::ReluPoolGrad>(maker);
  if (pool == nullptr || !is_same_view(pool->dx, grad->dy) || overlap(grad->x, grad->dy) ||
      !flow.is_read_only_by(grad->dy, *maker, {step})) {
    return;
  }
  op::Conv2dReluPoolWeightGrad fused{.grad = *grad, .winners = pool->winners};
  fused.grad.dy = pool->dy;
  flow.merge({*maker, step}, fused);
}

}  // namespace graphs
}  // namespace tessera::detail
