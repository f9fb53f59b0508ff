#include "core/graph/fusions/layer_norm_grad_add.h"

#include "core/dispatch/kernel_table.h"
#include "core/graph/fusions/patterns.h"
#include "core/ops/describe.h"

namespace tessera::detail {
namespace op {

TESSERA_DEFINE_OPERATION(LayerNormGradAdd)

void LayerNormGradAdd::compose(const Composer& parts) const {
  const Array own = addend.defined() ? Array::empty_like(dx) : Array(dx);
  parts.run(grad_into(own));
  if (addend.defined()) parts.map(dx, Fn::add, {own, addend});
  if (sums.defined()) parts.sum_columns(sums, dx);
}

}  // namespace op

namespace graphs {

namespace {

op::LayerNormGradAdd with_nothing_added(const op::LayerNormGrad& grad) {
  return {.dy = grad.dy,
          .x = grad.x,
          .weight = grad.weight,
          .mean = grad.mean,
          .rstd = grad.rstd,
          .dx = grad.dx,
          .dweight = grad.dweight,
          .dbias = grad.dbias};
}

}  // namespace

void fuse_layer_norm_grad_add(Dataflow& flow, size_t step) {
  const auto* grad = flow.as<op::LayerNormGrad>(step);
  if (grad == nullptr) return;
  const std::optional<Addition> add = addition_after(flow, grad->dx, step);
  if (!add) return;
  op::LayerNormGradAdd fused = with_nothing_added(*grad);
  fused.addend = add->addend;
  fused.dx = add->sum;
  flow.merge({step, add->step}, fused);
}

void fuse_sums_into_layer_norm_grad(Dataflow& flow, size_t step) {
  const std::optional<ColumnSums> found = column_sums_at(flow, step);
  if (!found) return;
  const Op& maker = flow[found->maker].op;
  if (!maker.is<op::LayerNormGrad, op::LayerNormGradAdd>()) return;
  const auto* plain = maker.as<op::LayerNormGrad>();
  op::LayerNormGradAdd fused = plain != nullptr ? with_nothing_added(*plain) : maker.get<op::LayerNormGradAdd>();
  if (fused.sums.defined() || !is_same_memory(fused.dx, found->terms) || fused.dx.shape() != found->terms.shape())
    return;
  fused.sums = found->sums;
  flow.merge({found->maker, step}, fused);
}

}  // namespace graphs
}  // namespace tessera::detail
