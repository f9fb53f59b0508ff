#pragma once

#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "autograd/engine/saved.h"
#include "autograd/engine/tensor_impl.h"

namespace tessera::detail {

class Backward;
class BackwardPass;
using BackwardFunction = std::function<void(Backward&)>;

/// One running or finished call of a module.
struct ModuleCall {
  std::shared_ptr<const Scope> scope;
  std::shared_ptr<ModuleCall> outer;
  std::function<void()> before_backward;
  std::function<void()> after_backward;
};

/// The scope of the module that this thread is running, or null.
const Scope* current_scope();
struct Origin;
Origin current_origin();

/// An operation in the gradient graph, or the accumulator of a leaf.
class Node {
 public:
  struct Output {
    Shape shape;
    DType dtype;
    Device device;
    HookList<GradHook> hooks{};
    std::weak_ptr<TensorImpl> retained_by{};
  };

  /// A chain of nodes is destroyed in a loop, however long it is.
  static std::shared_ptr<Node> create(std::string name);

  const Scope* scope() const;
  /// "linear in module 'fc1'"
  std::string describe() const;

  std::string name;
  std::vector<Edge> inputs;
  std::vector<Output> outputs;
  std::vector<std::shared_ptr<SavedSlot>> saved;
  BackwardFunction backward;
  std::shared_ptr<TensorImpl> leaf;  ///< Set in an accumulator, which has no inputs.
  std::shared_ptr<ModuleCall> call;
  uint64_t sequence = 0;  ///< Later nodes run first.
  uint64_t depth = 0;     ///< Greater than that of each input.
  bool spent = false;     ///< A pass has freed what this node needs.
  /// Other ranks wait for its backward function, so that runs on zeros if no gradient reaches it.
  bool is_collective = false;
};

/// A place in a node's list of inputs or of saved arrays. An operation names the places with enums of its own, in the
/// order of the lists that it passes to `record`. A loop may use a `size_t`, but a bare number does not compile.
class Position {
 public:
  template <class T>
    requires std::is_enum_v<T> || std::is_same_v<T, size_t>
  constexpr Position(T place) : index_(static_cast<size_t>(place)) {}
  constexpr operator size_t() const { return index_; }

 private:
  size_t index_;
};

/// What a backward function works with. The forms without a Position are for a node's only input or saved array.
///
/// A backward function normally computes on arrays. When the pass `creates_graph`, it computes on tensors instead, so
/// that its results can be differentiated. It gets those by joining saved arrays to the node's own edges, so the
/// forward pass keeps nothing more for this. An array that it sets in such a pass throws when it is differentiated.
class Backward {
 public:
  /// What a node keeps for its second run, which computes the gradients that the first one deferred.
  struct Deferred {
    std::vector<size_t> inputs;
    std::vector<std::shared_ptr<SavedSlot>> saved;
    std::vector<Array> grads;
    BackwardFunction function;
  };

  /// `tracked_grads` are `grads` with their histories, in a pass that creates a graph.
  Backward(BackwardPass& pass, Node& node, const std::vector<Array>& grads, const std::vector<Tensor>* tracked_grads)
      : pass_(pass), node_(node), grads_(grads), tracked_grads_(tracked_grads) {}
  Backward(BackwardPass& pass, Node& node, const Deferred& deferred)
      : pass_(pass), node_(node), grads_(deferred.grads), deferred_(&deferred) {}

  /// Of the output's shape and dtype, with any strides. Among several outputs, some may be undefined.
  const Array& grad(size_t output = 0) const { return grads_[output]; }
  const Node::Output& output(size_t index) const { return node_.outputs[index]; }
  bool needs(Position input) const;
  /// Throws if the array has been edited since it was saved.
  Array saved(Position index) const;
  Array saved() const { return saved(only); }

  /// Passes on an input's gradient, if it is needed. The engine undoes broadcasting, and converts dtype and device.
  void set(Position input, Array grad);
  void set(Array grad) { set(only, std::move(grad)); }
  /// Sets an input's gradient to that of the only output.
  void pass_on_grad(Position input = only);

  /// A leaf's own row-major gradient, if the caller may write there instead of calling `set`. It then must.
  std::optional<GradientSink::Buffer> destination(Position input);

  /// Offers to compute the gradients of `inputs` later, from the saved arrays `saved`. If this returns true, the caller
  /// skips them, and is called again when the pass completes, with `needs` true for those inputs alone. That happens
  /// only in a pass with `BackwardOptions::deferred`, and only for leaves.
  bool defer(std::initializer_list<Position> inputs, std::initializer_list<Position> saved);

  // The same on tensors. These work in any pass, and record history in one that creates a graph.

  bool creates_graph() const { return tracked_grads_ != nullptr; }
  Tensor grad_tensor(size_t output = 0) const {
    return creates_graph() ? (*tracked_grads_)[output] : wrap(grads_[output]);
  }
  /// `value` with the history of an input. It must have that input's shape and values, but may have another dtype.
  Tensor input(Position place, const Array& value) const;
  Tensor input(const Array& value) const { return input(only, value); }
  /// The same for an output.
  Tensor result(const Array& value, size_t output = 0) const;
  void set(Position input, const Tensor& grad);
  void set(const Tensor& grad) { set(only, grad); }
  /// Sets the gradients by differentiating `composed`, which computes the outputs from the inputs with differentiable
  /// operations. `values` has an array for each input, as `input` takes them, or an undefined one.
  void set_composed(const std::vector<Array>& values, const TensorFunction& composed);

  /// `value`, which has come from the inputs and gradients in an unknown way. Differentiating it throws, and gives the
  /// `reason`. Call this only in a pass that creates a graph.
  Tensor opaque(const Array& value, std::string reason) const;

 private:
  static constexpr size_t only = 0;

  bool is_deferred(size_t input) const;

  BackwardPass& pass_;
  Node& node_;
  const std::vector<Array>& grads_;
  const std::vector<Tensor>* tracked_grads_ = nullptr;
  const Deferred* deferred_ = nullptr;  ///< Set in the second run.
};

}  // namespace tessera::detail
