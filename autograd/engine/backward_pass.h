#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <queue>
#include <unordered_map>
#include <utility>
#include <vector>

#include "autograd/engine/backward.h"
#include "autograd/engine/node.h"
#include "autograd/engine/subgraph.h"
#include "autograd/parameter/gradient_sink.h"
#include "core/dispatch/context.h"

namespace tessera::detail {

/// One run of backward. A node runs when all its users have; of those that are ready, the latest made goes first.
///
/// Everything that the pass does to a leaf goes through `with_leaves`, and reaches the leaf through `sink_of`. A
/// deferred pass queues those actions and runs them later in the same order.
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

  void run_operations(std::vector<Tensor> seeds);
  void complete();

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
  bool visits(const Edge& edge) const;
  const std::shared_ptr<Node>& handle_of(const Node& node) const { return *pending_.at(&node).handle; }
  /// The gradients of the subgraph's targets.
  std::vector<Tensor> take_results() { return std::move(results_); }

  void defer(Node& node, Backward::Deferred deferred);
  Array full_scale_of(const Scope* scope, Device device) const;
  GradientScaling* scaling() const { return options_.scaling; }
  void queue_callback(std::function<void()> callback) { callbacks_.push_back(std::move(callback)); }
  void queue_after_operations(std::function<void()> action) { after_operations_.push_back(std::move(action)); }

  void pass_on(const Node& from, const Edge& edge, Array grad, const std::vector<Array>& sources);
  /// What `deliver` and `receive` do for an array, but with differentiable operations.
  void deliver_tracked(const Edge& edge, const Tensor& grad);
  std::optional<GradientSink::Buffer> destination(const Node& from, const Node& to);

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
  static void run_all(Actions& queue);
  /// Whether the pass calls the backward function of a node that it visits.
  bool runs(const Node& node) const;
  GradientSink* sink_of(TensorImpl& tensor) const;
  void add_to(TensorImpl& tensor, Array grad, const Array& scale) const;
  /// Counts each node's users, and refuses a spent graph before any gradient has changed. Returns the leaves.
  std::vector<TensorImpl*> discover();
  /// An activation's gradient is about as large as that of the layer before it, whichever module called it.
  void choose_followed_scopes(const GradientScaling& scaling);
  const Scope* scaling_scope(const Node& node) const;
  Array scale_of(const Node& node) const;
  Array full_scale_of(const Node& node) const { return full_scale_of(scaling_scope(node), node.outputs[0].device); }

  /// A node's gradient as users see it. Raising its scale widens it, as it might otherwise overflow.
  Array at_full_scale(const Node& node, const Array& grad) const;
  void deliver_seed(const Edge& root, Tensor seed);
  /// Brings a gradient to the shape, scale, dtype and device of the edge's tensor, and adds it to what has come so far.
  void deliver(const Edge& edge, Array grad, const Array& from_scale);
  /// Leaves a leaf's gradient in the queue, until the pass is completed.
  void hold(const Edge& edge, Array grad, const Array& scale);
  /// A leaf with hooks first sums its gradient here, as they must see all of it.
  void receive(const Edge& edge, Array grad, const Array& scale);
  /// Notes that one user of the node is done. A leaf is completed at once, so that its reduction can start.
  void arrive(Node& node);
  void complete_leaf(const Node& node);
  void call(const BackwardFunction& function, Backward backward);
  /// Shows a node's complete gradients to its hooks, and then to whoever keeps them.
  void finish_gradients(const Node& node, Pending& pending);
  void deliver_zeros(const Node& node);
  void run_node(Node& node);
  void enter(const ModuleCall* call);
  void leave(const ModuleCall* call);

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

}  // namespace tessera::detail
