#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "core/array/array.h"

namespace tessera::detail {

class Node;
struct TensorImpl;
namespace graphs {
class HostState;
}

/// The one owner of a leaf's gradient. Nothing else knows whether there is a gradient, where it is, or at what scale.
///
/// A backward pass calls `expect`, then `add` or `buffer` for each contribution, and then `complete`. Contributions
/// accumulate over passes until `clear`. There are three forms: LocalSink below, and the sinks of replicated and of
/// sharded buckets in distributed/sharding/reducer.cpp.
///
/// Gradients are in the compute type of the leaf, and are multiplied by `scale()`. No method that reads a gradient
/// communicates.
class GradientSink {
 public:
  struct Buffer {
    Array grad;       ///< Row-major.
    bool accumulate;  ///< Whether the caller adds to the contents, or overwrites them.
  };

  virtual ~GradientSink() = default;
  GradientSink(const GradientSink&) = delete;
  GradientSink& operator=(const GradientSink&) = delete;

  /// The backward pass that is starting will reach this leaf.
  virtual void expect() {}
  /// Memory into which the caller must write a contribution at `scale`. There is none if the sink already holds a
  /// gradient at another scale.
  std::optional<Buffer> buffer(const Array& scale);
  /// Adds `grad`, which is at `scale`. The sink may take the array over if the caller holds no other handle.
  void add(Array grad, const Array& scale);
  /// The pass has nothing more for this leaf.
  virtual void complete() {}
  void clear() {
    state_ = {};
    history_.reset();
  }

  /// The node whose only output is the gradient, after a backward pass with `create_graph`. Otherwise it is null.
  const std::shared_ptr<Node>& history() const { return history_; }
  void set_history(std::shared_ptr<Node> node) { history_ = std::move(node); }

  /// What `Tensor::grad` returns. It is undefined if there is no gradient.
  virtual Array expose() = 0;
  /// The gradient of the elements that this rank updates, or an undefined array. For a sharded leaf it is valid after
  /// `ShardOwner::finish_gradients`. The caller may edit the values.
  const Array& owned() const;
  /// An f64 scalar. Undefined stands for 1.
  const Array& scale() const { return state_.scale; }
  /// Brings `owned()` to a scale of 1.
  void unscale();

  // The memory behind the gradient, whatever it holds, for counting bytes.
  virtual const Array& local_memory() const { return state_.local; }
  virtual const Array& owned_memory() const { return state_.local; }

  /// Declares the state to the step that is being recorded.
  virtual void declare(graphs::HostState& host);

 protected:
  enum class Presence : uint8_t {
    absent,
    undecided,  ///< This rank has contributed nothing since the last `clear`, but another rank may have.
    present,
  };

  struct State {
    Presence presence = Presence::absent;
    Array local{};  ///< Where this rank's next contribution is added. It is undefined until there is a first one.
    Array scale{};
  };

  explicit GradientSink(const TensorImpl& leaf) : leaf_(leaf) {}

  /// Where a first contribution must go, or an undefined array if any memory will do.
  virtual Array reserved_buffer() = 0;

  const TensorImpl& leaf() const { return leaf_; }
  State& state() { return state_; }
  const State& state() const { return state_; }
  Array new_buffer() const;

 private:
  const TensorImpl& leaf_;
  State state_;
  std::shared_ptr<Node> history_;
};

/// The sink of a leaf that lives on one rank. The gradient is an array of its own, which `clear` frees.
class LocalSink final : public GradientSink {
 public:
  /// It starts with `grad`, at `scale`, if that is defined.
  explicit LocalSink(const TensorImpl& leaf, Array grad = {}, Array scale = {});

  Array expose() override;
  void declare(graphs::HostState& host) override;

 private:
  /// Recorded steps need the gradient at a fixed address, which the eager code between them must use too.
  struct RecordedBuffer {
    Array array;
    bool is_exposed = false;  ///< The step being recorded has called `grad()`, so it must not be overwritten there.
    /// The last step that made a gradient also cleared it, so any memory will do, as in eager mode.
    bool is_temporary = false;
  };

  Array reserved_buffer() override;

  std::weak_ptr<RecordedBuffer> recorded_;  ///< The recordings own it.
};

/// Whether two gradient scales are the same scalar. Undefined stands for 1.
bool is_same_scale(const Array& a, const Array& b);
/// `grad` times to / from, as `dtype`.
Array rescale(const Array& grad, const Array& from, const Array& to, DType dtype);
/// Whether no one else can see the array's memory, so that it may be edited or kept.
bool is_sole_owner(const Array& array);

}  // namespace tessera::detail
