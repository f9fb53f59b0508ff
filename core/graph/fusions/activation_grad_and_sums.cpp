#include "core/graph/fusions/activation_grad_and_sums.h"

#include "core/dispatch/kernel_table.h"
#include "core/graph/fusions/patterns.h"
#include "core/ops/describe.h"

namespace tessera::detail {
namespace op {

TESSERA_DEFINE_OPERATION(ActivationGradAndSums)

void ActivationGradAndSums::compose(const Composer& parts) const {
  parts.map(dx, slope, {dy, x});
  parts.sum_columns(sums, dx);
}

}  // namespace op

namespace graphs {

void fuse_activation_grad_and_sums(Dataflow& flow, size_t step) {
  const std::optional<ColumnSums> found = column_sums_at(flow, step);
  if (!found) return;
  const op::Map* slope = flow.plain_map(found->maker);
  if (slope == nullptr || !is_same_memory(slope->out, found->terms)) return;
  const Fn fn = slope->fn;
  if (fn != Fn::relu_grad && fn != Fn::gelu_grad && fn != Fn::gelu_tanh_grad && fn != Fn::silu_grad) return;
  // Joining the map before it, such as dropout's, saves a write and a read, which is more.
  if (flow.as<op::Map>(flow.writer(slope->a.array, found->maker)) != nullptr) return;
  flow.merge({found->maker, step}, op::ActivationGradAndSums{.slope = fn,
                                                             .dy = laid_out_like(slope->a.array, found->terms),
                                                             .x = laid_out_like(slope->b.array, found->terms),
                                                             .dx = found->terms,
                                                             .sums = found->sums});
}

}  // namespace graphs
}  // namespace tessera::detail
