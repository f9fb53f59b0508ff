#include "core/graph/passes/rewrite.h"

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
               {product.inputs[0], product.inputs[1], laid_out_like(activation.inputs[1], before)}, {out, {}});
  } else if (fn == Fn::gelu_tanh || !is_kept) {
    flow.merge({*step, map}, op::MatmulActivation{fn}, product.inputs, {out, is_kept ? before : Array()});
  }
}

bool is_plain_sum(const op::Reduce* reduce) {
  return reduce != nullptr && reduce->kind == op::Reduce::Kind::sum && reduce->scale == 1;
}

/// A linear layer's backward multiplies by the transposed gradient, and then sums that gradient over the batch.
void fuse_bias_gradient(Dataflow& flow, size_t step) {
  const Launch product = flow[step];
  const Array& a = product.inputs[0];
  const Array& out = product.outputs[0];
  if (out.size(0) != 1 || product.inputs[2].defined() || out.dtype() != compute_type(a.dtype())) return;
  for (const size_t reader : flow.readers(a, step)) {
    if (reader == flow.size() || !is_plain_sum(flow.as<op::Reduce>(reader))) continue;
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

bool is_slope(Fn fn) {
  return fn == Fn::relu_grad || fn == Fn::gelu_grad || fn == Fn::gelu_tanh_grad || fn == Fn::silu_grad;
}

/// Sums a bias's gradient in the gradient of the activation or LayerNorm that makes its terms.
void sum_where_made(Dataflow& flow, size_t step) {
  const Array terms = flow[step].inputs[0];
  const Array out = flow[step].outputs[0];
  const std::optional<size_t> maker = flow.writer(terms, step);
  if (!maker || terms.rank() != 2 || !terms.is_contiguous() || out.shape() != Shape{1, terms.size(1)} ||
      out.dtype() != compute_type(terms.dtype())) {
    return;
  }
  Launch work = flow[*maker];
  if (work.outputs.empty() || !is_same_memory(work.outputs[0], terms)) return;
  const Array sums = out.select(0, 0);
  if (const Fn fn = flow.plain_map(maker).value_or(Fn::copy); is_slope(fn)) {
    // Joining the map before it, as of dropout, saves a write and a read, which is more.
    if (flow.as<op::Map>(flow.writer(work.inputs[0], *maker)) != nullptr) return;
    flow.merge({*maker, step}, op::ActivationGradAndSums{fn},
               {laid_out_like(work.inputs[0], terms), laid_out_like(work.inputs[1], terms)}, {terms, sums});
  } else if (holds_any_of<op::MatmulGeluGrad>(work.op)) {
    // cuBLASLt gives the sums in the type of their terms, and f16 could overflow.
    if (work.outputs[0].size(2) != terms.size(1) || work.outputs[1].defined() || terms.dtype() == DType::f16) return;
    flow.merge({*maker, step}, work.op, work.inputs, {work.outputs[0], sums});
  } else if (holds_any_of<op::LayerNormGrad, op::LayerNormGradAdd>(work.op) &&
             work.outputs[0].shape() == terms.shape()) {
    work.inputs.resize(6);
    work.outputs.resize(4);
    if (work.outputs[3].defined()) return;
    work.outputs[3] = sums;
    flow.merge({*maker, step}, op::LayerNormGradAdd{}, work.inputs, work.outputs);
  }
}

}  // namespace

void fuse_products(Dataflow& flow) {
  for (size_t step = 0; step < flow.size(); ++step) {
    const Fn fn = flow.plain_map(step).value_or(Fn::copy);
    if (fn == Fn::relu || fn == Fn::gelu_tanh || fn == Fn::gelu_tanh_grad) fuse_activation(flow, step, fn);
  }
  // After the epilogues: one of those saves a write and a read, and a sum where its terms are made saves only a read.
  for (size_t step = 0; step < flow.size(); ++step) {
    if (is_plain_sum(flow.as<op::Reduce>(step))) sum_where_made(flow, step);
  }
  for (size_t step = 0; step < flow.size(); ++step) {
    if (flow.as<op::Matmul>(step) != nullptr) fuse_bias_gradient(flow, step);
  }
}

}  // namespace tessera::detail::graphs
