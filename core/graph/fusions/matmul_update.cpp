#include "core/graph/fusions/matmul_update.h"

#include "core/dispatch/kernel_table.h"
#include "core/graph/dataflow.h"
#include "core/graph/fusions/matmul_and_sums.h"
#include "core/ops/describe.h"

namespace tessera::detail {
namespace op {

TESSERA_DEFINE_OPERATION(MatmulUpdate)

double MatmulUpdate::flops() const { return product_flops(product.a, update.parameters.front().weight); }

void MatmulUpdate::compose(const Composer& parts) const {
  UpdateOperands operands = update;
  ParameterUpdate& parameter = operands.parameters.front();
  Matmul stored = product;
  if (!stored.out.defined()) {
    stored.out = Array::empty({1, product.a.size(1), product.b.size(2)}, parameter.weight.dtype(), product.a.device());
  }
  sums.defined() ? parts.run(MatmulAndSums{.product = stored, .sums = sums}) : parts.run(stored);
  parameter.gradient = graphs::laid_out_like(stored.out, parameter.weight);
  is_adam ? parts.run(AdamUpdate{adam, operands}) : parts.run(SgdUpdate{sgd, operands});
}

}  // namespace op

namespace graphs {

void fuse_matmul_update(Dataflow& flow, size_t step) {
  const auto* sgd = flow.as<op::SgdUpdate>(step);
  const auto* adam = flow.as<op::AdamUpdate>(step);
  if ((sgd == nullptr && adam == nullptr) || !flow[step].stream.device().is_cpu()) return;
  const op::UpdateOperands& update = sgd != nullptr ? sgd->operands : adam->operands;
  if (update.parameters.size() != 1) return;
  const Array& gradient = update.parameters.front().gradient;
  const std::optional<size_t> maker = flow.writer(gradient, step);
  const auto* with_sums = flow.as<op::MatmulAndSums>(maker);
  const op::Matmul* product = with_sums != nullptr ? &with_sums->product : flow.as<op::Matmul>(maker);
  if (product == nullptr || product->out.size(0) != 1 || !is_same_memory(product->out, gradient)) return;

  op::MatmulUpdate fused{.product = *product,
                         .sums = with_sums != nullptr ? Array(with_sums->sums) : Array(),
                         .is_adam = adam != nullptr,
                         .sgd = sgd != nullptr ? sgd->rule : op::SgdRule(),
                         .adam = adam != nullptr ? adam->rule : op::AdamRule(),
                         .update = update};
  fused.update.parameters.front().gradient = Array();
  if (!product->accumulate && flow.is_read_only_by(gradient, *maker, {step})) fused.product.out = Array();
  flow.merge({*maker, step}, fused);
}

}  // namespace graphs
}  // namespace tessera::detail
