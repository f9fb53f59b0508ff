#include "core/graph/fusions/add_layer_norm.h"

#include "core/dispatch/kernel_table.h"
#include "core/graph/fusions/patterns.h"
#include "core/ops/describe.h"

namespace tessera::detail {
namespace op {

TESSERA_DEFINE_OPERATION(AddLayerNorm)

void AddLayerNorm::compose(const Composer& parts) const {
  parts.map(sum, Fn::add, {x, residual});
  parts.run(norm_of(sum));
}

}  // namespace op

namespace graphs {

void fuse_add_layer_norm(Dataflow& flow, size_t step) {
  const auto* norm = flow.as<op::LayerNorm>(step);
  if (norm == nullptr) return;
  const std::optional<Addition> add = addition_before(flow, norm->x, step);
  if (!add) return;
  flow.merge({add->step, step}, op::AddLayerNorm{.eps = norm->eps,
                                                 .x = add->term,
                                                 .residual = add->addend,
                                                 .weight = norm->weight,
                                                 .bias = norm->bias,
                                                 .y = norm->y,
                                                 .mean = norm->mean,
                                                 .rstd = norm->rstd,
                                                 .sum = add->sum});
}

}  // namespace graphs
}  // namespace tessera::detail
