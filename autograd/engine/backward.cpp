#include "autograd/engine/backward.h"

#include <algorithm>
#include <queue>
#include <unordered_map>
#include <utility>

#include "autograd/engine/anomaly.h"
#include "autograd/engine/higher_order.h"
#include "autograd/engine/subgraph.h"
#include "autograd/engine/tape.h"
#include "autograd/modes.h"
#include "autograd/ops/elementwise.h"
#include "autograd/parameter/gradient_sink.h"
#include "autograd/parameter/shard.h"
#include "core/array/array_ops.h"
#include "core/dispatch/context.h"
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

Tensor seed_for(std::string_view op, const Tensor& root, const Tensor& grad) {
  const Array& value = array_of(root, op);
  if (!root.requires_grad()) {
    fail(
        "{}: this {} tensor has no history; it came from no tensor that requires gradients, from under a NoGradGuard, "
        "or from a gradient without create_graph",
        op, value.shape());
  }
  if (!grad.defined()) {
    if (value.numel() != 1) fail("{}: shape {} is not a scalar; reduce it, or pass its gradient", op, value.shape());
    return wrap(full_array(value.shape(), 1, compute_type(value.dtype()), value.device()));
  }
  if (grad.shape() != value.shape()) {
    fail("{}: the gradient has shape {} and the tensor {}; they must be equal", op, grad.shape(), value.shape());
  }
  return grad;
}

std::vector<Tensor> seeds_for(std::string_view op, const std::vector<Tensor>& roots, const std::vector<Tensor>& grads) {
  std::vector<Tensor> seeds(roots.size());
  for (size_t root = 0; root < roots.size(); ++root) seeds[root] = seed_for(op, roots[root], grads.at(root));
  return seeds;
}

std::vector<Edge> edges_of(const std::vector<Tensor>& tensors) {
  std::vector<Edge> edges(tensors.size());
  std::ranges::transform(tensors, edges.begin(), gradient_edge);
  return edges;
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

/// One run of backward. A node runs when all its users have; of those that are ready, the latest made goes first.
///
/// Everything that the pass does to a leaf goes through `with_leaves`, and reaches the leaf through `sink_of`. A
/// deferred pass queues those actions and runs them later in the same order, so its gradients are the same.
///
/// A pass with a subgraph is a call of `grad`. It visits only that subgraph and has no sinks. A pass that creates a
/// graph holds its gradients as tensors, in `Pending::tracked`, and any other pass holds bare arrays.
class BackwardPass {
 public:
  BackwardPass(std::vector<Edge> roots, BackwardOptions options, const Subgraph* subgraph = nullptr)
      : roots_(std::move(roots)),
        options_(std::move(options)),
        subgraph_(subgraph),
        is_deferring_(options_.deferred != nullptr),
        results_(subgraph != nullptr ? subgraph->targets().size() : 0) {}

  void run_operations(std::vector<Tensor> seeds) {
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

  void complete() {
    const Running running(*this);
    is_deferring_ = false;
    run_all(deferred_);
    run_all(callbacks_);
  }

  template <class Action>
  void with_leaves(Action action) {
    if (is_deferring_) {
      deferred_.emplace_back(std::move(action));
    } else {
      action();
    }
  }

  bool is_deferring() const { return is_deferring_; }
  bool accumulates() const { return subgraph_ == nullptr; }
  bool creates_graph() const { return options_.create_graph; }
  bool visits(const Edge& edge) const {
    return edge.node != nullptr && (subgraph_ == nullptr || subgraph_->contains(*edge.node));
  }
  const std::shared_ptr<Node>& handle_of(const Node& node) const { return *pending_.at(&node).handle; }
  /// The gradients of the subgraph's targets.
  std::vector<Tensor> take_results() { return std::move(results_); }

  void defer(Node& node, Backward::Deferred deferred) {
    deferred_.emplace_back([this, &node, deferred = std::move(deferred)] {
      const ScopedValue in_module(context().module_call, node.call);
      call(deferred.function, Backward(*this, node, deferred));
    });
  }

  Array full_scale_of(const Scope* scope, Device device) const {
    return options_.scaling == nullptr ? Array() : options_.scaling->full_scale_of(scope, device);
  }

  GradientScaling* scaling() const { return options_.scaling; }
  void queue_callback(std::function<void()> callback) { callbacks_.push_back(std::move(callback)); }
  void queue_after_operations(std::function<void()> action) { after_operations_.push_back(std::move(action)); }

  void pass_on(const Node& from, const Edge& edge, Array grad, const std::vector<Array>& sources) {
    if (context().detect_anomalies) {
      check_for_anomaly([&] { return "the gradient of " + from.describe(); }, grad, sources);
    }
    const Array scale = scale_of(from);
    if (options_.scaling != nullptr)
      options_.scaling->observe(scaling_scope(from), grad, !is_same_scale(scale, scale_of(*edge.node)));
    deliver(edge, std::move(grad), scale);
  }

  /// What `deliver` and `receive` do for an array, but with differentiable operations.
  void deliver_tracked(const Edge& edge, const Tensor& grad) {
    const Node::Output& target = edge.node->outputs[edge.output];
    const Tensor fitted = sum_to_shape(grad, target.shape).to(target.device, target.dtype);
    Pending& pending = pending_.at(edge.node.get());
    pending.reached = true;
    pending.tracked.resize(edge.node->outputs.size());
    Tensor& sum = pending.tracked[edge.output];
    sum = sum.defined() ? sum + fitted : fitted;
  }

  std::optional<GradientSink::Buffer> destination(const Node& from, const Node& to) {
    if (to.leaf == nullptr || !to.leaf->leaf->grad_hooks.empty() || context().detect_anomalies) return std::nullopt;
    GradientSink* sink = sink_of(*to.leaf);
    const Node::Output& output = to.outputs[0];
    const Array scale = scale_of(to);
    const bool unmoved =
        to.leaf->value.device() == output.device && compute_type(to.leaf->value.dtype()) == output.dtype;
    if (sink == nullptr || !unmoved || !to.leaf->requires_grad || !is_same_scale(scale_of(from), scale))
      return std::nullopt;
    pending_.at(&to).reached = true;
    if (!is_deferring_ && is_same_scale(scale, full_scale_of(to))) return sink->buffer(scale);
    // The sink cannot take it as it is, but through `set` the gradient would be rounded to 16 bits.
    staged_.emplace_back(&to, Array::empty(output.shape, output.dtype, output.device));
    return GradientSink::Buffer{staged_.back().second, false};
  }

 private:
  using Actions = std::vector<std::function<void()>>;

  /// Puts the thread in the modes of a backward pass.
  class Running {
   public:
    explicit Running(BackwardPass& pass)
        : pass_(rank_.backward_pass, &pass), grad_mode_(rank_.grad_enabled, pass.creates_graph()) {}

   private:
    Context& rank_ = context();
    ScopedValue<BackwardPass*> pass_;
    ScopedValue<bool> grad_mode_;
    ScopedValue<std::optional<DType>> no_autocast_{rank_.autocast, std::nullopt};
    ScopedValue<SaveInterceptor*> no_interceptor_{rank_.save_interceptor, nullptr};
  };

  struct Pending {
    int users = 0;
    bool reached = false;  ///< Some gradient has come.
    std::vector<Array> grads;
    std::vector<Tensor> tracked;
    const std::shared_ptr<Node>* handle = nullptr;  ///< In an edge that leads to the node.
  };

  struct HookedCall {
    int nodes_left = 0;
    bool entered = false;
  };

  struct LaterFirst {
    bool operator()(const Node* a, const Node* b) const { return a->sequence < b->sequence; }
  };

  static bool has_hooks(const ModuleCall& call) { return call.before_backward || call.after_backward; }

  /// An action may queue another. Each one frees what it has captured as soon as it has run.
  static void run_all(Actions& queue) {
    while (!queue.empty()) {
      for (auto& action : std::exchange(queue, {})) std::exchange(action, nullptr)();
    }
  }

  /// Whether the pass calls the backward function of a node that it visits.
  bool runs(const Node& node) const {
    return node.leaf == nullptr && (subgraph_ == nullptr || subgraph_->leads_to_target(node));
  }

  GradientSink* sink_of(TensorImpl& tensor) const {
    if (!accumulates()) return nullptr;
    return options_.sink_for ? options_.sink_for(tensor) : leaf_state(tensor).sink.get();
  }

  void add_to(TensorImpl& tensor, Array grad, const Array& scale) const {
    if (GradientSink* sink = sink_of(tensor)) sink->add(std::move(grad), scale);
  }

  /// Counts each node's users, and refuses a spent graph before any gradient has changed. Returns the leaves.
  std::vector<TensorImpl*> discover() {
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

  /// An activation's gradient is about as large as that of the layer before it, whichever module called it.
  void choose_followed_scopes(const GradientScaling& scaling) {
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

  const Scope* scaling_scope(const Node& node) const {
    const auto followed = followed_.find(&node);
    return followed != followed_.end() ? followed->second : node.scope();
  }

  Array scale_of(const Node& node) const {
    if (options_.scaling == nullptr) return {};
    return options_.scaling->scale_of(scaling_scope(node), node.outputs[0].device);
  }

  Array full_scale_of(const Node& node) const { return full_scale_of(scaling_scope(node), node.outputs[0].device); }

  /// A node's gradient as users see it. Raising its scale widens it, as it might otherwise overflow.
  Array at_full_scale(const Node& node, const Array& grad) const {
    const Array scale = scale_of(node);
    const Array full = full_scale_of(node);
    return is_same_scale(scale, full) ? grad : rescale(grad, scale, full, compute_type(grad.dtype()));
  }

  void deliver_seed(const Edge& root, Tensor seed) {
    if (creates_graph()) return deliver_tracked(root, seed);
    Array grad = array_of(seed);
    seed = Tensor();  // The array may then be added to in place.
    deliver(root, std::move(grad), options_.seed_scale);
  }

  /// Brings a gradient to the shape, scale, dtype and device of the edge's tensor, and adds it to what has come so far.
  void deliver(const Edge& edge, Array grad, const Array& from_scale) {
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
      deferred_.emplace_back(
          [this, &edge, grad = std::move(grad), scale]() mutable { receive(edge, std::move(grad), scale); });
    } else {
      receive(edge, std::move(grad), scale);
    }
  }

  /// A leaf with hooks first sums its gradient here, as they must see all of it.
  void receive(const Edge& edge, Array grad, const Array& scale) {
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

  /// Notes that one user of the node is done. A leaf is completed at once, so that its reduction can start.
  void arrive(Node& node) {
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

  void complete_leaf(const Node& node) {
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

  void call(const BackwardFunction& function, Backward backward) {
    function(backward);
    for (const auto& [to, grad] : std::exchange(staged_, {})) {
      with_leaves(
          [this, &node = *to, grad = at_full_scale(*to, grad)] { add_to(*node.leaf, grad, full_scale_of(node)); });
    }
  }

  /// Shows a node's complete gradients to its hooks, and then to whoever keeps them.
  void finish_gradients(const Node& node, Pending& pending) {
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

  void deliver_zeros(const Node& node) {
    const Node::Output& output = node.outputs[0];
    const Array zeros = full_array(output.shape, 0, output.dtype, output.device);
    if (creates_graph()) return deliver_tracked({handle_of(node)}, wrap(zeros));
    receive({handle_of(node)}, zeros, {});
  }

  void run_node(Node& node) {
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

  void enter(const ModuleCall* call) {
    if (call == nullptr) return;
    enter(call->outer.get());
    if (call->before_backward && !std::exchange(calls_.at(call).entered, true)) call->before_backward();
  }

  void leave(const ModuleCall* call) {
    for (; call != nullptr; call = call->outer.get()) {
      if (call->after_backward && --calls_.at(call).nodes_left == 0) call->after_backward();
    }
  }

  std::vector<Edge> roots_;  ///< They keep the graph alive.
  BackwardOptions options_;
  const Subgraph* subgraph_;
  bool is_deferring_;
  std::vector<Tensor> results_;
  std::unordered_map<const Node*, Pending> pending_;
  std::unordered_map<const Node*, const Scope*> followed_;
  std::unordered_map<const ModuleCall*, HookedCall> calls_;
  std::priority_queue<Node*, std::vector<Node*>, LaterFirst> ready_;
  Actions after_operations_;
  Actions deferred_;
  Actions callbacks_;
  /// The running node's destinations that have yet to reach their sinks, by leaf.
  std::vector<std::pair<const Node*, Array>> staged_;
};

Array Backward::saved(Position index) const {
  return unpack((deferred_ != nullptr ? deferred_->saved : node_.saved)[index], [this] { return node_.describe(); });
}

bool Backward::needs(Position input) const {
  return deferred_ != nullptr ? is_deferred(input) : pass_.visits(node_.inputs[input]);
}

Tensor Backward::result(const Array& value, size_t output) const {
  return with_history(value, {pass_.handle_of(node_), output});
}

bool Backward::is_deferred(size_t input) const { return std::ranges::count(deferred_->inputs, input) > 0; }

bool Backward::defer(std::initializer_list<Position> inputs, std::initializer_list<Position> saved) {
  if (!pass_.is_deferring()) return false;
  Deferred deferred{.inputs = {}, .saved = {}, .grads = grads_, .function = node_.backward};
  for (const size_t input : inputs) {
    if (!needs(input)) continue;
    if (node_.inputs[input].node->leaf == nullptr) return false;
    deferred.inputs.push_back(input);
  }
  deferred.saved.resize(node_.saved.size());
  for (const size_t index : saved) {
    this->saved(index);  // Any recomputation runs now, while ZeRO-3 has the weights.
    deferred.saved[index] = node_.saved[index];
  }
  pass_.defer(node_, std::move(deferred));
  return true;
}

void Backward::set(Position input, Array grad) {
  if (!needs(input) || !grad.defined()) return;
  if (creates_graph()) return set(input, opaque(grad, "its gradient has no differentiable form"));
  pass_.pass_on(node_, node_.inputs[input], std::move(grad), grads_);
}

void Backward::set(Position input, const Tensor& grad) {
  if (!needs(input) || !grad.defined()) return;
  if (creates_graph()) return pass_.deliver_tracked(node_.inputs[input], grad);
  pass_.pass_on(node_, node_.inputs[input], array_of(grad), grads_);
}

std::optional<GradientSink::Buffer> Backward::destination(Position input) {
  if (creates_graph()) return std::nullopt;
  return pass_.destination(node_, *node_.inputs[input].node);
}

Array scale_in_this_pass(const TensorImpl& leaf) {
  return context().backward_pass->full_scale_of(leaf.leaf->scope.get(), leaf.value.device());
}

GradientScaling* scaling_of_this_pass() { return context().backward_pass->scaling(); }

bool is_creating_graph() {
  const Context& rank = context();
  // A recomputation inside the pass has an interceptor, and records a forward pass.
  return rank.backward_pass != nullptr && rank.backward_pass->creates_graph() && rank.grad_enabled &&
         rank.save_interceptor == nullptr;
}

bool is_accumulating_pass() { return context().backward_pass->accumulates(); }

bool is_deferred_pass() { return context().backward_pass->is_deferring(); }

void run_with_leaves(std::function<void()> action) { context().backward_pass->with_leaves(std::move(action)); }

void run_after_operations(std::function<void()> action) {
  context().backward_pass->queue_after_operations(std::move(action));
}

void run_backward(const std::vector<Tensor>& roots, const std::vector<Tensor>& grads, const BackwardOptions& options) {
  std::vector<Tensor> seeds = seeds_for("backward", roots, grads);
  std::vector<Edge> edges = edges_of(roots);
  if (options.deferred != nullptr) {
    auto pass = std::make_shared<BackwardPass>(std::move(edges), options);
    pass->run_operations(std::move(seeds));
    options.deferred->push(std::move(pass));
    return;
  }
  BackwardPass pass(std::move(edges), options);
  pass.run_operations(std::move(seeds));
  pass.complete();
}

std::vector<Tensor> run_grad(const std::vector<Tensor>& roots, const std::vector<Tensor>& grads,
                             const std::vector<Tensor>& inputs, const BackwardOptions& options) {
  std::vector<Tensor> seeds = seeds_for("grad", roots, grads);
  std::vector<Edge> edges = edges_of(roots);
  const Subgraph subgraph(edges, edges_of(inputs), options.is_inner);
  BackwardPass pass(std::move(edges), options, &subgraph);
  pass.run_operations(std::move(seeds));
  pass.complete();
  return pass.take_results();
}

void DeferredGradients::complete_oldest() {
  const std::shared_ptr<BackwardPass> pass = std::move(passes_.front());
  passes_.pop_front();
  pass->complete();
}

}  // namespace tessera::detail

void tessera::queue_backward_callback(std::function<void()> callback) {
  detail::BackwardPass* pass = detail::context().backward_pass;
  if (pass == nullptr) detail::fail("queue_backward_callback: no backward pass is running; call it from a hook");
  pass->queue_callback(std::move(callback));
}
