#include <algorithm>

#include "core/graph/composed.h"
#include "core/graph/passes/rewrite.h"

namespace tessera::detail::graphs {
namespace {

void fuse_residual(Dataflow& flow, size_t step) {
  Launch norm = flow[step];
  const Array sum = norm.inputs[0];
  const std::optional<size_t> add = flow.writer(sum, step);
  if (!add || flow.plain_map(add) != Fn::add || !is_same_memory(flow[*add].outputs[0], sum)) return;
  norm.inputs[0] = laid_out_like(flow[*add].inputs[0], sum);
  norm.inputs.push_back(laid_out_like(flow[*add].inputs[1], sum));
  norm.outputs.push_back(sum);
  flow.merge({*add, step}, op::AddLayerNorm{std::get<op::LayerNorm>(norm.op)}, norm.inputs, norm.outputs);
}

/// The only step that reads an output.
std::optional<size_t> sole_reader(const Dataflow& flow, const Array& output, size_t step) {
  const std::vector<size_t> readers = flow.readers(output, step);
  return readers.size() == 1 && readers[0] < flow.size() ? std::optional(readers[0]) : std::nullopt;
}

/// Merges a step with the addition that alone reads its first output. The other term becomes input 5 of `fused`.
void fuse_addition_after(Dataflow& flow, size_t step, const Op& fused, size_t outputs) {
  Launch work = flow[step];
  const Array result = work.outputs[0];
  const std::optional<size_t> add = sole_reader(flow, result, step);
  if (!add || flow.plain_map(add) != Fn::add || !flow.is_unchanged(result, step, *add)) return;
  const std::vector<Array>& terms = flow[*add].inputs;
  const size_t own = is_same_memory(terms[0], result) ? 0 : 1;
  if (!is_same_memory(terms[own], result) ||
      std::ranges::any_of(work.outputs, [&](const Array& out) { return overlap(out, terms[1 - own]); })) {
    return;
  }
  work.inputs.resize(6);
  work.inputs[5] = laid_out_like(terms[1 - own], result);
  work.outputs.resize(outputs);
  work.outputs[0] = laid_out_like(flow[*add].outputs[0], result);
  flow.merge({step, *add}, fused, work.inputs, work.outputs);
}

/// Where a tail's result has two users, their gradients are added up for it.
void fuse_addition_before(Dataflow& flow, size_t step) {
  Launch grad = flow[step];
  const Array sum = grad.inputs[0];
  const std::optional<size_t> add = flow.writer(sum, step);
  if (!add || flow.plain_map(add) != Fn::add || !is_same_memory(flow[*add].outputs[0], sum) ||
      !flow.is_read_only_by(sum, *add, {step})) {
    return;
  }
  grad.inputs[0] = laid_out_like(flow[*add].inputs[0], sum);
  grad.inputs[6] = laid_out_like(flow[*add].inputs[1], sum);
  flow.merge({*add, step}, grad.op, grad.inputs, grad.outputs);
}

bool halves_by_maximum(const op::PoolGeometry* pool, const Array& x) {
  return pool != nullptr && pool->kind == op::PoolGeometry::Kind::max && !pool->adaptive && pool->kernel == Size2(2) &&
         pool->stride == Size2(2) && pool->padding == Size2(0) && x.size(2) % 2 == 0 && x.size(3) % 2 == 0;
}

/// A BatchNorm in training, and the activation that reads its output first.
struct ActivatedNorm {
  size_t norm;
  size_t activation;
  Fn fn;
  Array y;
  Array activated;
};

std::optional<ActivatedNorm> activated_norm(const Dataflow& flow, std::optional<size_t> step) {
  const auto* norm = flow.as<op::BatchNorm>(step);
  if (!step || norm == nullptr || !norm->training) return std::nullopt;
  const Array& y = flow[*step].outputs[0];
  const std::vector<size_t> readers = flow.readers(y, *step);
  if (readers.empty() || readers[0] == flow.size()) return std::nullopt;
  const Fn fn = flow.plain_map(readers[0]).value_or(Fn::copy);
  const Launch& map = flow[readers[0]];
  if (!slope_of(fn) || !is_same_memory(map.inputs[0], y) || !flow.is_unchanged(y, *step, readers[0]))
    return std::nullopt;
  return ActivatedNorm{*step, readers[0], fn, y, laid_out_like(map.outputs[0], y)};
}

void fuse_tail_gradient(Dataflow& flow, size_t step) {
  Launch grad = flow[step];
  const std::optional<ActivatedNorm> forward = activated_norm(flow, flow.writer(grad.inputs[3], step));
  const std::optional<size_t> slope = flow.writer(grad.inputs[0], step);
  if (!forward || !slope || flow.plain_map(slope) != slope_of(forward->fn)) return;
  const auto holds = [&](const Array& array, const Array& made, size_t maker, size_t reader) {
    return is_same_memory(array, made) && flow.is_unchanged(made, maker, reader);
  };

  // The kernel works the forward pass out again, so it must find what that pass read.
  const Launch& norm = flow[forward->norm];
  const Array bias = norm.inputs[2];
  const bool has_same_weight =
      norm.inputs[1].defined() ? holds(grad.inputs[2], norm.inputs[1], forward->norm, step) : !grad.inputs[2].defined();
  const Array& saved = flow[*slope].inputs[1];
  const bool is_own_slope = holds(saved, forward->y, forward->norm, *slope) ||
                            (forward->fn == Fn::relu && holds(saved, forward->activated, forward->activation, *slope));
  if (!is_own_slope || !has_same_weight || !flow.is_unchanged(bias, forward->norm, step) ||
      !holds(grad.inputs[1], norm.inputs[0], forward->norm, step) ||
      !is_same_memory(flow[*slope].outputs[0], grad.inputs[0]) ||
      !flow.is_read_only_by(grad.inputs[0], *slope, {step})) {
    return;
  }

  grad.inputs[0] = laid_out_like(flow[*slope].inputs[0], forward->y);
  grad.inputs.insert(grad.inputs.end(), {bias, Array()});
  op::BatchNormTailGrad fused{{.activation = forward->fn}};
  std::vector<size_t> parts{*slope, step};
  const std::optional<size_t> pool = flow.writer(grad.inputs[0], *slope);
  if (pool && halves_by_maximum(flow.as<op::Pool2dGrad>(pool), forward->y) &&
      is_same_view(flow[*pool].inputs[1], forward->activated) &&
      flow.is_unchanged(forward->activated, forward->activation, *pool) &&
      is_same_view(flow[*pool].outputs[0], grad.inputs[0]) && flow.is_read_only_by(grad.inputs[0], *pool, {*slope})) {
    grad.inputs[0] = flow[*pool].inputs[0];
    fused.pools = true;
    parts.insert(parts.begin(), *pool);
  }
  if (const auto place = flow.merge(parts, fused, grad.inputs, grad.outputs)) fuse_addition_before(flow, *place);
}

void fuse_tail(Dataflow& flow, const ActivatedNorm& found) {
  if (!flow.is_read_only_by(found.y, found.norm, {found.activation})) return;
  Launch norm = flow[found.norm];
  op::BatchNormTail fused{std::get<op::BatchNorm>(norm.op), {.activation = found.fn}};
  std::vector<size_t> parts{found.norm, found.activation};
  norm.outputs[0] = found.activated;
  const std::optional<size_t> pool = sole_reader(flow, found.activated, found.activation);
  if (pool && halves_by_maximum(flow.as<op::Pool2d>(pool), found.y) &&
      is_same_view(flow[*pool].inputs[0], found.activated)) {
    fused.tail.pools = true;
    parts.push_back(*pool);
    norm.outputs[0] = flow[*pool].outputs[0];
  }
  norm.inputs.emplace_back();
  if (const auto place = flow.merge(parts, fused, norm.inputs, norm.outputs)) {
    fuse_addition_after(flow, *place, fused, norm.outputs.size());
  }
}

}  // namespace

void fuse_norms(Dataflow& flow) {
  // Backward first, as that frees the forward pass from keeping what lies between its parts.
  for (size_t step = 0; step < flow.size(); ++step) {
    if (flow.as<op::BatchNormGrad>(step) != nullptr) fuse_tail_gradient(flow, step);
    if (flow.as<op::LayerNormGrad>(step) != nullptr) fuse_addition_after(flow, step, op::LayerNormGradAdd{}, 4);
  }
  for (size_t step = 0; step < flow.size(); ++step) {
    if (const std::optional<ActivatedNorm> found = activated_norm(flow, step)) fuse_tail(flow, *found);
    if (flow.as<op::LayerNorm>(step) != nullptr) fuse_residual(flow, step);
  }
}

}  // namespace tessera::detail::graphs
