// ReLU keeps order, so it commutes with a maximum. Where a window has a positive value the same pixel wins either way,
// and where it has none the gradient is zero either way.

#include "core/array/array_ops.h"
#include "core/graph/fusions/patterns.h"
#include "core/graph/fusions/relu_pool.h"
#include "core/graph/passes/rewrite.h"
#include "core/ops/ops.h"

namespace tessera::detail::graphs {
namespace {

struct PoolGradients {
  size_t pool_step;
  size_t relu_step;
  op::Pool2dGrad pool;
  op::Map relu;
};

/// The backward steps of a ReLU and its pooling, if they are the last two readers of the activation.
std::optional<PoolGradients> find_gradients(const Dataflow& flow, const std::vector<size_t>& readers, size_t step) {
  if (readers.size() != 3 || readers.back() == flow.size()) return std::nullopt;
  const size_t pool_step = readers[1];
  const size_t relu_step = readers.back();
  const auto* pool_grad = flow.as<op::Pool2dGrad>(pool_step);
  const op::Map* relu_grad = flow.plain_map(relu_step, Fn::relu_grad);
  if (pool_grad == nullptr || relu_grad == nullptr) return std::nullopt;
  const Array& x = flow[step].op.get<op::Map>().a.array;
  const auto& pool = flow[readers.front()].op.get<op::Pool2d>();
  const Array& between = pool_grad->dx;
  const bool fits = is_same_view(pool_grad->x, pool.x) && is_same_view(pool_grad->y, pool.y) &&
                    is_same_memory(relu_grad->a.array, between) && is_same_memory(relu_grad->b.array, pool.x) &&
                    flow.is_read_only_by(between, pool_step, {relu_step}) &&
                    flow.is_unchanged(between, pool_step, relu_step) && flow.is_unchanged(pool.x, step, relu_step) &&
                    flow.is_unchanged(x, step, relu_step) && !overlap(relu_grad->out, x);
  if (!fits) return std::nullopt;
  return PoolGradients{pool_step, relu_step, *pool_grad, *relu_grad};
}

/// Whether the four steps can become an op::ReluPool at the pooling and an op::ReluPoolGrad at the ReLU's gradient.
bool suits_relu_pool(const Dataflow& flow, const op::Pool2d& pool, const Array& x, const PoolGradients& gradients) {
  const Array& dy = gradients.pool.dy;
  return x.device().is_cpu() && halves_by_maximum(pool.geometry, x) && !overlap(pool.y, x) &&
         !overlap(gradients.relu.out, dy) && flow.is_unchanged(dy, gradients.pool_step, gradients.relu_step);
}

}  // namespace

void pool_before_relu(Dataflow& flow, size_t step) {
  const op::Map* relu = flow.plain_map(step, Fn::relu);
  if (relu == nullptr) return;
  const std::vector<size_t> readers = flow.readers(relu->out, step);
  if (readers.empty() || readers.front() == flow.size() || overlap(relu->a.array, relu->out)) return;
  const auto* pool = flow.as<op::Pool2d>(readers.front());
  if (pool == nullptr || pool->geometry.kind != op::PoolGeometry::Kind::max || !is_same_memory(pool->x, relu->out) ||
      !flow.is_unchanged(pool->x, step, readers.front())) {
    return;
  }
  const std::optional<PoolGradients> gradients = find_gradients(flow, readers, step);
  if (readers.size() > 1 && !gradients) return;

  const DType compute = relu->compute;
  const Array x = laid_out_like(relu->a.array, pool->x);
  const Array result = pool->y;
  if (gradients && suits_relu_pool(flow, *pool, x, *gradients)) {
    const Array winners = flow.trace().add_temporary_like(result);
    flow.remove(step);
    flow.replace(readers.front(), op::ReluPool{.x = x, .y = result, .winners = winners});
    flow.remove(gradients->pool_step);
    flow.replace(
        gradients->relu_step,
        op::ReluPoolGrad{.dy = gradients->pool.dy, .winners = winners, .dx = laid_out_like(gradients->relu.out, x)});
    return;
  }
  const Array maxima = flow.trace().add_temporary_like(result);
  flow.replace(step, op::Pool2d{.geometry = pool->geometry, .x = x, .y = maxima});
  flow.replace(readers.front(), op::Map{.fn = Fn::relu, .compute = compute, .a = maxima, .out = result});
  if (!gradients) return;
  const Array masked = flow.trace().add_temporary_like(result);
  flow.replace(gradients->pool_step,
               op::Map{.fn = Fn::relu_grad, .compute = compute, .a = gradients->pool.dy, .b = maxima, .out = masked});
  flow.replace(gradients->relu_step, op::Pool2dGrad{.geometry = gradients->pool.geometry,
                                                    .dy = masked,
                                                    .x = x,
                                                    .y = maxima,
                                                    .dx = laid_out_like(gradients->relu.out, x)});
}

}  // namespace tessera::detail::graphs
