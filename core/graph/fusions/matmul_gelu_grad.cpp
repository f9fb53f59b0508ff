#include "core/graph/fusions/matmul_gelu_grad.h"

#include "core/dispatch/kernel_table.h"
#include "core/graph/fusions/activation_grad_and_sums.h"
#include "core/graph/fusions/patterns.h"
#include "core/ops/describe.h"

namespace tessera::detail {
namespace op {

TESSERA_DEFINE_OPERATION(MatmulGeluGrad)

void MatmulGeluGrad::compose(const Composer& parts) const {
  parts.run(Matmul{.a = a, .b = b, .out = out});
  if (!sums.defined()) return parts.map(out, Fn::gelu_tanh_grad, {out, before});
  const Array rows = out.select(0, 0);
  parts.run(ActivationGradAndSums{
      .slope = Fn::gelu_tanh_grad, .dy = rows, .x = before.select(0, 0), .dx = rows, .sums = sums});
}

}  // namespace op

namespace graphs {

void fuse_matmul_gelu_grad(Dataflow& flow, size_t step) {
  const op::Map* slope = flow.plain_map(step, Fn::gelu_tanh_grad);
  if (slope == nullptr) return;
  const std::optional<size_t> maker = product_before(flow, slope->a.array, step);
  if (!maker) return;
  const auto& product = flow[*maker].op.get<op::Matmul>();
  if (product.bias.defined() || !flow.is_read_only_by(product.out, *maker, {step})) return;
  flow.merge({*maker, step}, op::MatmulGeluGrad{.a = product.a,
                                                .b = product.b,
                                                .before = laid_out_like(slope->b.array, product.out),
                                                .out = laid_out_like(slope->out, product.out)});
}

void fuse_sums_into_matmul_gelu_grad(Dataflow& flow, size_t step) {
  const std::optional<ColumnSums> found = column_sums_at(flow, step);
  // cuBLASLt gives the sums in the type of their terms, and f16 could overflow.
  if (!found || found->terms.dtype() == DType::f16) return;
  const auto* maker = flow.as<op::MatmulGeluGrad>(found->maker);
  if (maker == nullptr || maker->sums.defined() || !is_same_memory(maker->out, found->terms) ||
      maker->out.size(2) != found->terms.size(1)) {
    return;
  }
  op::MatmulGeluGrad fused = *maker;
  fused.sums = found->sums;
  flow.merge({found->maker, step}, fused);
}

}  // namespace graphs
}  // namespace tessera::detail
