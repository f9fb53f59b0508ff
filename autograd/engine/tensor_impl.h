#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>
#include <variant>

#include "autograd/engine/activation_sharding.h"
#include "autograd/parameter/gradient_sink.h"
#include "autograd/tensor.h"
#include "core/array/array.h"
#include "core/dispatch/scope.h"
#include "core/ops/random.h"

namespace tessera::detail {

class Node;
struct Shard;

/// Where a tensor's gradient goes: one output of a node. A null node means nowhere.
struct Edge {
  std::shared_ptr<Node> node;
  size_t output = 0;
};

/// How to fill a parameter, or any part of one, by global element index.
using Initializer = std::variant<Scalar, op::Random>;

using GradHook = std::function<Tensor(const Tensor&)>;

/// What a leaf has once it requires gradients or becomes a parameter.
struct LeafState {
  std::shared_ptr<GradientSink> sink;  ///< Never null.

  /// The f32 weights behind a 16-bit value, and the value's version when the two last agreed.
  Array master;
  uint64_t master_version = 0;

  bool is_parameter = false;
  std::optional<Initializer> initializer;  ///< Set while the value is unfilled.
  std::shared_ptr<Shard> shard;            ///< Set once the tensor is distributed across ranks.
  std::shared_ptr<const Scope> scope;      ///< A parameter's or buffer's own name, under its module's scope.

  HookList<GradHook> grad_hooks;
  HookList<std::function<void(const Tensor&)>> ready_hooks;
  std::weak_ptr<Node> accumulator;
  std::mutex mutex;  ///< For what a forward pass creates on first use, as threads may share a model.
};

struct TensorImpl {
  Array value;
  std::atomic<bool> unfilled = false;
  bool awaits_owner = false;   ///< The value of a distributed parameter may not be here yet.
  bool requires_grad = false;  ///< Of a leaf.
  std::unique_ptr<LeafState> leaf;
  Edge history;

  /// For a view: the tensor that is no view and whose storage this shares. Edits through any view rewrite the base's
  /// history and count in its `edits`; a view whose own count is behind derives its history from the base again.
  std::shared_ptr<TensorImpl> base;
  uint64_t edits = 0;

  ActivationSharding sharding;  ///< Use `sharding_of`, because a view shares its base's.
};

inline ActivationSharding& sharding_of(TensorImpl& impl) { return (impl.base != nullptr ? *impl.base : impl).sharding; }

struct TensorAccess {
  static const std::shared_ptr<TensorImpl>& pointer(const Tensor& tensor) { return tensor.impl_; }
  static Tensor handle(std::shared_ptr<TensorImpl> impl) {
    Tensor tensor;
    tensor.impl_ = std::move(impl);
    return tensor;
  }
};

/// Throws, naming `op`, for an undefined tensor.
TensorImpl& impl_of(const Tensor& tensor, std::string_view op = "Tensor");
/// The tensor's data, filled first if it is an unfilled parameter. It starts no collective, but waits for an
/// all-gather that an update has started. A ZeRO-3 weight has no memory until an operation uses it.
const Array& array_of(const Tensor& tensor, std::string_view op = "Tensor");
/// An undefined tensor gives an undefined array.
Array array_or_none(const Tensor& tensor);
/// A leaf with no history. An undefined array gives an undefined tensor.
Tensor wrap(Array value);

/// Creates the state on first use.
LeafState& leaf_state(TensorImpl& impl);
/// Whether a module has registered it, as a parameter or a buffer.
inline bool is_module_state(const TensorImpl& impl) { return impl.leaf != nullptr && impl.leaf->scope != nullptr; }

}  // namespace tessera::detail
