// ReLU keeps order, so it commutes with a maximum. Where a window has a positive value the same pixel wins either way,
// and where it has none the gradient is zero either way.

#include <algorithm>

#include "core/graph/passes/rewrite.h"

namespace tessera::detail::graphs {
namespace {

struct Gradients {
  size_t pool;
  size_t relu;
};

/// The backward steps of a ReLU and its pooling, if they are the last two readers of the activation.
std::optional<Gradients> find_gradients(const Dataflow& flow, const std::vector<size_t>& readers, size_t relu) {
  if (readers.size() != 3 || readers[2] == flow.size()) return std::nullopt;
  const Gradients steps{readers[1], readers[2]};
  if (flow.as<op::Pool2dGrad>(steps.pool) == nullptr || flow.plain_map(steps.relu) != Fn::relu_grad)
    return std::nullopt;
  const Launch& pool = flow[readers[0]];
  const Launch& pool_grad = flow[steps.pool];
  const Launch& relu_grad = flow[steps.relu];
  const Array& between = pool_grad.outputs[0];
  const bool fits =
      is_same_view(pool_grad.inputs[1], pool.inputs[0]) && is_same_view(pool_grad.inputs[2], pool.outputs[0]) &&
      is_same_memory(relu_grad.inputs[0], between) && is_same_memory(relu_grad.inputs[1], pool.inputs[0]) &&
      flow.is_read_only_by(between, steps.pool, {steps.relu}) && flow.is_unchanged(between, steps.pool, steps.relu) &&
      flow.is_unchanged(pool.inputs[0], relu, steps.relu) &&
      flow.is_unchanged(flow[relu].inputs[0], relu, steps.relu) && !overlap(relu_grad.outputs[0], flow[relu].inputs[0]);
  return fits ? std::optional(steps) : std::nullopt;
}

void swap_with_pooling(Dataflow& flow, size_t step) {
  const Launch relu = flow[step];
  const std::vector<size_t> readers = flow.readers(relu.outputs[0], step);
  if (readers.empty() || readers[0] == flow.size() || overlap(relu.inputs[0], relu.outputs[0])) return;
  const Launch pool = flow[readers[0]];
  const auto* geometry = std::get_if<op::Pool2d>(&pool.op);
  if (geometry == nullptr || geometry->kind != op::PoolGeometry::Kind::max ||
      !is_same_memory(pool.inputs[0], relu.outputs[0]) || !flow.is_unchanged(pool.inputs[0], step, readers[0])) {
    return;
  }
  const std::optional<Gradients> gradients = find_gradients(flow, readers, step);
  if (readers.size() > 1 && !gradients) return;

  const Array x = laid_out_like(relu.inputs[0], pool.inputs[0]);
  const Array& result = pool.outputs[0];
  const Array maxima = flow.trace().add_temporary_like(result);
  flow.replace(step, pool.op, {x}, {maxima});
  flow.replace(readers[0], relu.op, {maxima}, {result});
  if (!gradients) return;
  const Launch pool_grad = flow[gradients->pool];
  const Launch relu_grad = flow[gradients->relu];
  const Array masked = flow.trace().add_temporary_like(result);
  flow.replace(gradients->pool, relu_grad.op, {pool_grad.inputs[0], maxima}, {masked});
  flow.replace(gradients->relu, pool_grad.op, {masked, x, maxima}, {laid_out_like(relu_grad.outputs[0], x)});
}

}  // namespace

void pool_before_relu(Dataflow& flow) {
  for (size_t step = 0; step < flow.size(); ++step) {
    if (flow.plain_map(step) == Fn::relu) swap_with_pooling(flow, step);
  }
}

}  // namespace tessera::detail::graphs
