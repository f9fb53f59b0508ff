#include "autograd/engine/backward_pass.h"

#include <algorithm>
#include <utility>

#include "autograd/engine/anomaly.h"
#include "autograd/engine/deferred_gradients.h"
#include "autograd/engine/higher_order.h"
#include "autograd/engine/tape.h"
#include "autograd/modes.h"
#include "autograd/ops/elementwise.h"
#include "autograd/parameter/shard.h"
#include "core/array/array_ops.h"
#include "core/errors/fail.h"
#include "core/graph/recording.h"

namespace tessera::detail {
namespace {

Tensor run_hooks(const HookList<GradHook>& hooks, Tensor grad) {
  for (const auto& hook : hooks.current()) {
    const Tensor replacement = (*hook)(grad);
    if (!replacement.defined()) continue;
    if (replacement.shape() != grad.shape()) {
      fail("backward: a hook returned shape {} for a gradient of shape {}", replacement.shape(), grad.shape());
    }
    grad = replacement.to(grad.device(), grad.dtype());
  }
  return grad;
}

Array run_hooks(const HookList<GradHook>& hooks, Array grad) {
  return array_of(run_hooks(hooks, wrap(std::move(grad))));
}

const HookList<GradHook>& hooks_of(const Node& node, size_t output) {
  return node.leaf != nullptr ? node.leaf->leaf->grad_hooks : node.outputs[output].hooks;
}

/// Neither a reduction across ranks nor a replay would keep the history of a leaf's gradient.
void require_room_for_history(const std::vector<TensorImpl*>& leaves) {
  graphs::refuse("backward with create_graph", "a replay leaves no history in the gradients; use grad() instead");
  for (const TensorImpl* leaf : leaves) {
    if (shard_of(*leaf) == nullptr) continue;
    fail(
        "backward: '{}' is distributed across ranks, so its gradient can have no history; use grad() with create_graph",
        path_of(leaf->leaf->scope.get()));
  }
}

}  // namespace

void BackwardPass::run_operations(std::vector<Tensor> seeds) {
  const Running running(*this);
  const std::vector<TensorImpl*> leaves = discover();
  if (options_.create_graph && accumulates()) require_room_for_history(leaves);
  for (TensorImpl* leaf : leaves) {
    if (GradientSink* sink = sink_of(*leaf)) sink->expect();
  }
  if (options_.scaling != nullptr) choose_followed_scopes(*options_.scaling);
  for (size_t root = 0; root < roots_.size(); ++root) {
    if (visits(roots_[root])) deliver_seed(roots_[root], std::move(seeds[root]));
  }
  for (const Edge& root : roots_) {
    if (visits(root)) arrive(*root.node);
  }
  while (!ready_.empty()) {
    Node& node = *ready_.top();
    ready_.pop();
    run_node(node);
  }
  for (const Edge& root : roots_) {
    if (!options_.retain_graph && visits(root) && runs(*root.node)) root.node->spent = true;
  }
  run_all(after_operations_);
}

void BackwardPass::complete() {
  const Running running(*this);
  is_deferring_ = false;
  run_all(deferred_);
  run_all(callbacks_);
}

bool BackwardPass::visits(const Edge& edge) const {
  return edge.node != nullptr && (subgraph_ == nullptr || subgraph_->contains(*edge.node));
}

void BackwardPass::defer(Node& node, Backward::Deferred deferred) {
  deferred_.emplace_back([this, &node, deferred = std::move(deferred)] {
    const ScopedValue in_module(context().module_call, node.call);
    call(deferred.function, Backward(*this, node, deferred));
  });
}

Array BackwardPass::full_scale_of(const Scope* scope, Device device) const {
  return options_.scaling == nullptr ? Array() : options_.scaling->full_scale_of(scope, device);
}

void BackwardPass::pass_on(const Node& from, const Edge& edge, Array grad, const std::vector<Array>& sources) {
  if (context().detect_anomalies) {
    check_for_anomaly([&] { return "the gradient of " + from.describe(); }, grad, sources);
  }
  const Array scale = scale_of(from);
  if (options_.scaling != nullptr)
    options_.scaling->observe(scaling_scope(from), grad, !is_same_scale(scale, scale_of(*edge.node)));
  deliver(edge, std::move(grad), scale);
}

void BackwardPass::deliver_tracked(const Edge& edge, const Tensor& grad) {
  const Node::Output& target = edge.node->outputs[edge.output];
  const Tensor fitted = sum_to_shape(grad, target.shape).to(target.device, target.dtype);
  Pending& pending = pending_.at(edge.node.get());
  pending.reached = true;
  pending.tracked.resize(edge.node->outputs.size());
  Tensor& sum = pending.tracked[edge.output];
  sum = sum.defined() ? sum + fitted : fitted;
}

std::optional<GradientSink::Buffer> BackwardPass::destination(const Node& from, const Node& to) {
  if (to.leaf == nullptr || !to.leaf->leaf->grad_hooks.empty() || context().detect_anomalies) return std::nullopt;
  GradientSink* sink = sink_of(*to.leaf);
  const Node::Output& output = to.outputs[0];
  const Array scale = scale_of(to);
  const bool unmoved = to.leaf->value.device() == output.device && compute_type(to.leaf->value.dtype()) == output.dtype;
  if (sink == nullptr || !unmoved || !to.leaf->requires_grad || !is_same_scale(scale_of(from), scale))
    return std::nullopt;
  pending_.at(&to).reached = true;
  if (is_same_scale(scale, full_scale_of(to))) {
    if (!is_deferring_) return sink->buffer(scale);
    if (const Array sum = options_.deferred->sum_to_add_to(*to.leaf, scale); sum.defined())
      return GradientSink::Buffer{sum, true};
  }
  // The sink cannot take it as it is, but through `set` the gradient would be rounded to 16 bits.
  staged_.emplace_back(&to, Array::empty(output.shape, output.dtype, output.device));
  return GradientSink::Buffer{staged_.back().second, false};
}

void BackwardPass::run_all(Actions& queue) {
  while (!queue.empty()) {
    for (auto& action : std::exchange(queue, {})) std::exchange(action, nullptr)();
  }
}

bool BackwardPass::runs(const Node& node) const {
  return node.leaf == nullptr && (subgraph_ == nullptr || subgraph_->leads_to_target(node));
}

GradientSink* BackwardPass::sink_of(TensorImpl& tensor) const {
  if (!accumulates()) return nullptr;
  return options_.sink_for ? options_.sink_for(tensor) : leaf_state(tensor).sink.get();
}

void BackwardPass::add_to(TensorImpl& tensor, Array grad, const Array& scale) const {
  if (GradientSink* sink = sink_of(tensor)) sink->add(std::move(grad), scale);
}

std::vector<TensorImpl*> BackwardPass::discover() {
  std::vector<TensorImpl*> leaves;
  std::vector<Node*> unvisited;
  const auto reach = [&](const Edge& edge) {
    if (!visits(edge)) return;
    Pending& pending = pending_[edge.node.get()];
    pending.handle = &edge.node;
    if (pending.users++ == 0) unvisited.push_back(edge.node.get());
  };
  std::for_each(roots_.begin(), roots_.end(), reach);
  while (!unvisited.empty()) {
    const Node& node = *unvisited.back();
    unvisited.pop_back();
    if (node.leaf != nullptr) leaves.push_back(node.leaf.get());
    if (!runs(node)) continue;
    if (node.spent) {
      fail(
          "backward: a second backward reached {}, which the first one freed; run forward again, or pass "
          "retain_graph = true the first time",
          node.describe());
    }
    for (const ModuleCall* call = node.call.get(); call != nullptr; call = call->outer.get()) {
      if (has_hooks(*call) && !options_.is_inner) ++calls_[call].nodes_left;
    }
    std::for_each(node.inputs.begin(), node.inputs.end(), reach);
  }
  return leaves;
}

void BackwardPass::choose_followed_scopes(const GradientScaling& scaling) {
  using Kind = GradientScaling::Kind;
  std::vector<const Node*> followers;
  for (const auto& [node, pending] : pending_) {
    if (node->leaf == nullptr && scaling.kind_of(node->scope()) == Kind::following) followers.push_back(node);
  }
  std::sort(followers.begin(), followers.end(), LaterFirst());  // The queue's order, so the earliest comes first.
  for (const Node* node : followers) {
    const Node* latest = nullptr;
    for (const Edge& input : node->inputs) {
      if (input.node == nullptr || input.node->leaf != nullptr) continue;
      if (latest == nullptr || input.node->sequence > latest->sequence) latest = input.node.get();
    }
    if (latest == nullptr) continue;
    if (const Scope* scope = scaling_scope(*latest); scaling.kind_of(scope) != Kind::given) followed_[node] = scope;
  }
}

const Scope* BackwardPass::scaling_scope(const Node& node) const {
  const auto followed = followed_.find(&node);
  return followed != followed_.end() ? followed->second : node.scope();
}

Array BackwardPass::scale_of(const Node& node) const {
  if (options_.scaling == nullptr) return {};
  return options_.scaling->scale_of(scaling_scope(node), node.outputs[0].device);
}

Array BackwardPass::at_full_scale(const Node& node, const Array& grad) const {
  const Array scale = scale_of(node);
  const Array full = full_scale_of(node);
  return is_same_scale(scale, full) ? grad : rescale(grad, scale, full, compute_type(grad.dtype()));
}

void BackwardPass::deliver_seed(const Edge& root, Tensor seed) {
  if (creates_graph()) return deliver_tracked(root, seed);
  Array grad = array_of(seed);
  seed = Tensor();  // The array may then be added to in place.
  deliver(root, std::move(grad), options_.seed_scale);
}

void BackwardPass::deliver(const Edge& edge, Array grad, const Array& from_scale) {
  const Node& node = *edge.node;
  const Node::Output& target = node.outputs[edge.output];
  const Array scale = node.leaf != nullptr ? full_scale_of(node) : scale_of(node);
  const bool converts = !is_same_scale(from_scale, scale_of(node));
  if (grad.shape() != target.shape) {
    grad = sum_to(grad, target.shape, converts ? compute_type(grad.dtype()) : target.dtype);
  }
  grad = to_device(rescale(grad, from_scale, scale, target.dtype), target.device);
  if (converts && options_.scaling != nullptr) options_.scaling->observe(scaling_scope(node), grad, true);

  if (node.leaf != nullptr && is_deferring_) {
    hold(edge, std::move(grad), scale);
  } else {
    receive(edge, std::move(grad), scale);
  }
}

void BackwardPass::hold(const Edge& edge, Array grad, const Array& scale) {
  pending_.at(edge.node.get()).reached = true;
  if (const auto held = options_.deferred->hold(*edge.node->leaf, {std::move(grad), scale}))
    deferred_.emplace_back([this, edge, held] { receive(edge, std::move(held->grad), held->scale); });
}

void BackwardPass::receive(const Edge& edge, Array grad, const Array& scale) {
  const Node& node = *edge.node;
  Pending& pending = pending_.at(&node);
  pending.reached = true;
  if (node.leaf != nullptr && accumulates() && node.leaf->leaf->grad_hooks.empty()) {
    if (node.leaf->requires_grad) add_to(*node.leaf, std::move(grad), scale);
    return;
  }
  pending.grads.resize(node.outputs.size());
  Array& sum = pending.grads[edge.output];
  if (!sum.defined()) {
    sum = std::move(grad);
    return;
  }
  if (!is_sole_owner(sum)) std::swap(sum, grad);
  if (is_sole_owner(sum)) {
    map_into(sum, Fn::add, {sum, grad});
  } else {
    sum = map(Fn::add, {sum, grad});
  }
}

void BackwardPass::arrive(Node& node) {
  if (--pending_.at(&node).users > 0) return;
  if (runs(node)) {
    ready_.push(&node);
  } else if (!accumulates()) {
    finish_gradients(node, pending_.at(&node));
    pending_.at(&node) = {};
  } else {
    with_leaves([this, &node] { complete_leaf(node); });
  }
}

void BackwardPass::complete_leaf(const Node& node) {
  // A hook may convert the leaf, and so replace its sink.
  const auto sink = [&] { return sink_of(*node.leaf); };
  if (sink() == nullptr) return;
  const LeafState& leaf = *node.leaf->leaf;
  Pending& pending = pending_.at(&node);
  if (pending.reached && node.leaf->requires_grad) {
    if (!pending.tracked.empty()) accumulate_with_history(*node.leaf, run_hooks(leaf.grad_hooks, pending.tracked[0]));
    if (!pending.grads.empty())
      add_to(*node.leaf, run_hooks(leaf.grad_hooks, std::move(pending.grads[0])), full_scale_of(node));
    if (sink() == leaf.sink.get()) {
      for (const auto& hook : leaf.ready_hooks.current()) (*hook)(TensorAccess::handle(node.leaf));
    }
  }
  sink()->complete();
}

void BackwardPass::call(const BackwardFunction& function, Backward backward) {
  function(backward);
  for (const auto& [to, grad] : std::exchange(staged_, {})) {
    const Array scaled = at_full_scale(*to, grad);
    if (is_deferring_) {
      hold({handle_of(*to)}, scaled, full_scale_of(*to));
    } else {
      add_to(*to->leaf, scaled, full_scale_of(*to));
    }
  }
}

void BackwardPass::finish_gradients(const Node& node, Pending& pending) {
  std::vector<Array>& grads = pending.grads;
  for (size_t index = 0; index < pending.tracked.size(); ++index) {
    Tensor& grad = pending.tracked[index];
    if (grad.defined()) grad = run_hooks(hooks_of(node, index), grad);
    grads.push_back(array_or_none(grad));
  }
  for (size_t index = 0; index < grads.size(); ++index) {
    if (!grads[index].defined()) continue;
    if (const auto& hooks = hooks_of(node, index); !creates_graph() && !hooks.empty()) {
      const Array hooked = run_hooks(hooks, at_full_scale(node, grads[index]));
      grads[index] = rescale(hooked, full_scale_of(node), scale_of(node), grads[index].dtype());
    }
    if (context().detect_anomalies) {
      check_for_anomaly([&] { return "gathering the gradient for " + node.describe(); }, grads[index], {});
    }
    const auto retainer = accumulates() ? node.outputs[index].retained_by.lock() : nullptr;
    if (retainer == nullptr) continue;
    if (creates_graph()) {
      accumulate_with_history(*retainer, pending.tracked[index]);
    } else {
      add_to(*retainer, at_full_scale(node, grads[index]), full_scale_of(node));
    }
  }
  if (subgraph_ == nullptr || !pending.reached) return;
  for (const size_t target : subgraph_->targets_at(node)) {
    const size_t output = subgraph_->targets()[target].output;
    results_[target] = creates_graph() ? pending.tracked[output] : wrap(grads[output]);
  }
}

void BackwardPass::deliver_zeros(const Node& node) {
  const Node::Output& output = node.outputs[0];
  const Array zeros = full_array(output.shape, 0, output.dtype, output.device);
  if (creates_graph()) return deliver_tracked({handle_of(node)}, wrap(zeros));
  receive({handle_of(node)}, zeros, {});
}

void BackwardPass::run_node(Node& node) {
  if (!calls_.empty()) enter(node.call.get());
  Pending& pending = pending_.at(&node);
  if (node.is_collective && !pending.reached) deliver_zeros(node);
  if (pending.reached) {
    const ScopedValue in_module(context().module_call, node.call);
    finish_gradients(node, pending);
    const std::vector<Array> grads = std::move(pending.grads);
    const std::vector<Tensor> tracked = std::move(pending.tracked);
    call(node.backward, Backward(*this, node, grads, creates_graph() ? &tracked : nullptr));
  }
  if (!options_.retain_graph &&
      std::any_of(node.saved.begin(), node.saved.end(), [](const auto& slot) { return slot != nullptr; })) {
    node.saved.clear();
    node.backward = nullptr;
    node.spent = true;
  }
  for (const Edge& input : node.inputs) {
    if (visits(input)) arrive(*input.node);
  }
  if (!calls_.empty()) leave(node.call.get());
}

void BackwardPass::enter(const ModuleCall* call) {
  if (call == nullptr) return;
  enter(call->outer.get());
  if (call->before_backward && !std::exchange(calls_.at(call).entered, true)) call->before_backward();
}

void BackwardPass::leave(const ModuleCall* call) {
  for (; call != nullptr; call = call->outer.get()) {
    if (call->after_backward && --calls_.at(call).nodes_left == 0) call->after_backward();
  }
}

}  // namespace tessera::detail
