#include "core/graph/rewrite.h"

namespace tessera::detail::graphs {
namespace {

/// A product of two matrices whose output only holds its result, in their type.
bool has_room_for_epilogue(const Dataflow& flow, size_t step) {
  const auto* product = flow.as<op::Matmul>(step);
  if (product == nullptr || product->accumulate) return false;
  const Array& out = flow[step].outputs[0];
  return out.size(0) == 1 && out.dtype() == flow[step].inputs[0].dtype();
}

void fuse_activation(Dataflow& flow, size_t map, Fn fn) {
  const Launch activation = flow[map];
  const std::optional<size_t> step = flow.writer(activation.inputs[0], map);
  if (!step || !has_room_for_epilogue(flow, *step)) return;
  const Launch product = flow[*step];
  const Array& before = product.outputs[0];
  if (!is_same_memory(before, activation.inputs[0])) return;

  const Array out = laid_out_like(activation.outputs[0], before);
  const bool is_kept = !flow.is_read_only_by(before, *step, {map});
  if (fn == Fn::gelu_tanh_grad) {
    if (is_kept || product.inputs[2].defined()) return;
    flow.merge({*step, map}, op::MatmulGeluGrad{},
               {product.inputs[0], product.inputs[1], laid_out_like(activation.inputs[1], before)}, {out});
  } else if (fn == Fn::gelu_tanh || !is_kept) {
    flow.merge({*step, map}, op::MatmulActivation{fn}, product.inputs, {out, is_kept ? before : Array()});
  }
}

/// A linear layer's backward multiplies by the transposed gradient, and then sums that gradient over the batch.
void fuse_bias_gradient(Dataflow& flow, size_t step) {
  const Launch product = flow[step];
  const Array& a = product.inputs[0];
  const Array& out = product.outputs[0];
  if (out.size(0) != 1 || product.inputs[2].defined() || out.dtype() != compute_type(a.dtype())) return;
  for (const size_t reader : flow.readers(a, step)) {
    const auto* sum = reader < flow.size() ? flow.as<op::Reduce>(reader) : nullptr;
    if (sum == nullptr || sum->kind != op::Reduce::Kind::sum || sum->scale != 1) continue;
    const Array sums = flow[reader].outputs[0];
    if (!is_same_view(flow[reader].inputs[0], a.select(0, 0).transpose(0, 1)) || sums.dtype() != out.dtype() ||
        sums.shape() != Shape{1, a.size(1)}) {
      continue;
    }
    flow.merge({step, reader}, op::MatmulAndSums{std::get<op::Matmul>(product.op)}, {a, product.inputs[1]},
               {out, sums.select(0, 0)});
    return;
  }
}

}  // namespace

void fuse_products(Dataflow& flow) {
  for (size_t step = 0; step < flow.size(); ++step) {
    const Fn fn = flow.plain_map(step).value_or(Fn::copy);
    if (fn == Fn::relu || fn == Fn::gelu_tanh || fn == Fn::gelu_tanh_grad) fuse_activation(flow, step, fn);
  }
  for (size_t step = 0; step < flow.size(); ++step) {
    if (flow.as<op::Matmul>(step) != nullptr) fuse_bias_gradient(flow, step);
  }
}

}  // namespace tessera::detail::graphs
