#include "autograd/engine/backward.h"

#include <algorithm>
#include <queue>
#include <unordered_map>
#include <utility>

#include "autograd/engine/anomaly.h"
#include "autograd/engine/tape.h"
#include "autograd/modes.h"
#include "autograd/parameter/gradient_sink.h"
#include "core/array/array_ops.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

Array run_hooks(const HookList<GradHook>& hooks, Array grad) {
  for (const auto& hook : hooks.current()) {
    const Tensor replacement = (*hook)(wrap(grad));
    if (!replacement.defined()) continue;
    if (replacement.shape() != grad.shape()) {
      fail("backward: a hook returned shape {} for a gradient of shape {}", replacement.shape(), grad.shape());
    }
    grad = cast(to_device(array_of(replacement), grad.device()), grad.dtype());
  }
  return grad;
}

Array seed_for(const Tensor& root, const Tensor& grad) {
  const Array& value = array_of(root, "backward");
  if (!root.requires_grad()) {
    fail(
        "backward: this {} tensor has no history; it came from no tensor that requires gradients, or from under a "
        "NoGradGuard",
        value.shape());
  }
  if (!grad.defined()) {
    if (value.numel() != 1) fail("backward: shape {} is not a scalar; reduce it, or pass its gradient", value.shape());
    return full_array(value.shape(), 1, compute_type(value.dtype()), value.device());
  }
  if (grad.shape() != value.shape()) {
    fail("backward: the gradient has shape {} and the tensor {}; they must be equal", grad.shape(), value.shape());
  }
  return array_of(grad);
}

}  // namespace

/// One run of backward. A node runs when all its users have; of those that are ready, the latest made goes first.
///
/// Everything that the pass does to a leaf goes through `with_leaves`, and reaches the leaf through `sink_of`. A
/// deferred pass queues those actions and runs them later in the same order, so its gradients are the same.
class BackwardPass {
 public:
  BackwardPass(std::vector<Edge> roots, BackwardOptions options)
      : roots_(std::move(roots)), options_(std::move(options)), is_deferring_(options_.deferred != nullptr) {}

  void run_operations(std::vector<Array> seeds) {
    const Running running(*this);
    for (TensorImpl* leaf : discover()) {
      if (GradientSink* sink = sink_of(*leaf)) sink->expect();
    }
    if (options_.scaling != nullptr) choose_followed_scopes(*options_.scaling);
    for (size_t root = 0; root < roots_.size(); ++root)
      deliver(roots_[root], std::move(seeds[root]), options_.seed_scale);
    for (const Edge& root : roots_) arrive(*root.node);
    while (!ready_.empty()) {
      Node& node = *ready_.top();
      ready_.pop();
      run_node(node);
    }
    for (const Edge& root : roots_) {
      if (!options_.retain_graph && root.node->leaf == nullptr) root.node->spent = true;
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
    explicit Running(BackwardPass& pass) : pass_(rank_.backward_pass, &pass) {}

   private:
    Context& rank_ = context();
    ScopedValue<BackwardPass*> pass_;
    ScopedValue<bool> no_grad_{rank_.grad_enabled, false};
    ScopedValue<std::optional<DType>> no_autocast_{rank_.autocast, std::nullopt};
    ScopedValue<SaveInterceptor*> no_interceptor_{rank_.save_interceptor, nullptr};
  };

  struct Pending {
    int users = 0;
    bool reached = false;  ///< Some gradient has come.
    std::vector<Array> grads;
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

  GradientSink* sink_of(TensorImpl& tensor) const {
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
      if (edge.node != nullptr && pending_[edge.node.get()].users++ == 0) unvisited.push_back(edge.node.get());
    };
    std::for_each(roots_.begin(), roots_.end(), reach);
    while (!unvisited.empty()) {
      const Node& node = *unvisited.back();
      unvisited.pop_back();
      if (node.spent) {
        fail(
            "backward: a second backward reached {}, which the first one freed; run forward again, or pass "
            "retain_graph = true the first time",
            node.describe());
      }
      for (const ModuleCall* call = node.call.get(); call != nullptr; call = call->outer.get()) {
        if (has_hooks(*call)) ++calls_[call].nodes_left;
      }
      if (node.leaf != nullptr) leaves.push_back(node.leaf.get());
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
    if (node.leaf != nullptr && node.leaf->leaf->grad_hooks.empty()) {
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
    if (node.leaf == nullptr) {
      ready_.push(&node);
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

  void run_node(Node& node) {
    if (!calls_.empty()) enter(node.call.get());
    if (pending_.at(&node).reached) {
      const ScopedValue in_module(context().module_call, node.call);
      std::vector<Array> grads = std::move(pending_.at(&node).grads);
      for (size_t index = 0; index < grads.size(); ++index) {
        if (!grads[index].defined()) continue;
        const Node::Output& output = node.outputs[index];
        if (!output.hooks.empty()) {
          const Array hooked = run_hooks(output.hooks, at_full_scale(node, grads[index]));
          grads[index] = rescale(hooked, full_scale_of(node), scale_of(node), grads[index].dtype());
        }
        if (context().detect_anomalies) {
          check_for_anomaly([&] { return "gathering the gradient for " + node.describe(); }, grads[index], {});
        }
        if (const auto tensor = output.retained_by.lock()) {
          add_to(*tensor, at_full_scale(node, grads[index]), full_scale_of(node));
        }
      }
      call(node.backward, Backward(*this, node, grads));
    }
    if (!options_.retain_graph &&
        std::any_of(node.saved.begin(), node.saved.end(), [](const auto& slot) { return slot != nullptr; })) {
      node.saved.clear();
      node.backward = nullptr;
      node.spent = true;
    }
    for (const Edge& input : node.inputs) {
      if (input.node != nullptr) arrive(*input.node);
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
  bool is_deferring_;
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
  if (needs(input) && grad.defined()) pass_.pass_on(node_, node_.inputs[input], std::move(grad), grads_);
}

std::optional<GradientSink::Buffer> Backward::destination(Position input) {
  return pass_.destination(node_, *node_.inputs[input].node);
}

Array scale_in_this_pass(const TensorImpl& leaf) {
  return context().backward_pass->full_scale_of(leaf.leaf->scope.get(), leaf.value.device());
}

GradientScaling* scaling_of_this_pass() { return context().backward_pass->scaling(); }

bool is_deferred_pass() { return context().backward_pass->is_deferring(); }

void run_with_leaves(std::function<void()> action) { context().backward_pass->with_leaves(std::move(action)); }

void run_after_operations(std::function<void()> action) {
  context().backward_pass->queue_after_operations(std::move(action));
}

void run_backward(const std::vector<Tensor>& roots, const std::vector<Tensor>& grads, const BackwardOptions& options) {
  std::vector<Edge> edges;
  std::vector<Array> seeds;
  for (size_t root = 0; root < roots.size(); ++root) {
    seeds.push_back(seed_for(roots[root], grads.at(root)));
    edges.push_back(gradient_edge(roots[root]));
  }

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
