#include "core/graph/fusions/matmul_activation.h"

#include "core/dispatch/kernel_table.h"
#include "core/graph/fusions/patterns.h"
#include "core/ops/describe.h"

namespace tessera::detail {
namespace op {

TESSERA_DEFINE_OPERATION(MatmulActivation)

void MatmulActivation::compose(const Composer& parts) const {
  const Array& product = before.defined() ? before : out;
  parts.run(Matmul{.a = a, .b = b, .bias = bias, .out = product});
  parts.map(out, activation, {product});
}

}  // namespace op

namespace graphs {

void fuse_matmul_activation(Dataflow& flow, size_t step) {
  const op::Map* activation = flow.plain_map(step);
  if (activation == nullptr || (activation->fn != Fn::relu && activation->fn != Fn::gelu_tanh)) return;
  const std::optional<size_t> maker = product_before(flow, activation->a.array, step);
  if (!maker) return;
  const auto& product = flow[*maker].op.get<op::Matmul>();
  const bool is_kept = !flow.is_read_only_by(product.out, *maker, {step});
  if (is_kept && activation->fn == Fn::relu) return;
  flow.merge({*maker, step}, op::MatmulActivation{.activation = activation->fn,
                                                  .a = product.a,
                                                  .b = product.b,
                                                  .bias = product.bias,
                                                  .out = laid_out_like(activation->out, product.out),
                                                  .before = is_kept ? Array(product.out) : Array()});
}

}  // namespace graphs
}  // namespace tessera::detail
