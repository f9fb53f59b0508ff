#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "autograd/engine/tensor_impl.h"
#include "core/array/placement.h"

// A tensor that is distributed across ranks, as autograd, modules, optimizers and checkpoints see it.
namespace tessera::detail {

/// The sharding engine, as the layers below `distributed` see it. `index` is a parameter's `Shard::index`.
class ShardOwner {
 public:
  virtual ~ShardOwner() = default;

  // These start no collective. They are called for a parameter whose `awaits_owner` is set.
  /// Waits for the all-gather that the last update started. Throws if the parameter is on another pipeline stage.
  virtual void wait_for_value(size_t index) = 0;
  /// Throws if the user may not see the values now, because that would take an all-gather on this rank alone.
  virtual void require_readable(size_t index) const = 0;

  /// A step that is being recorded uses one of the parameters.
  virtual void join_recording() = 0;
  /// The running backward pass reaches one of the parameters.
  virtual void join_backward() = 0;

  // These are collectives, which do nothing if there is nothing to do.
  /// Brings the owned gradients up to date.
  virtual void finish_gradients() = 0;
  /// Brings the owned weights up to date with in-place edits of the values. Call it before reading or writing them.
  virtual void absorb_edits() = 0;
  /// Starts to bring the values up to date with the owned weights, after an update that also wrote the rounded copies.
  virtual void publish_weights() = 0;
  /// Does the same after anything else has written the owned weights.
  virtual void reload_weights() = 0;
};

/// The part of a tensor that this rank updates and saves. The arrays are flat, and may be empty.
struct Shard {
  Placement placement;
  Array weight;                     ///< In full precision, and on the host if it is offloaded.
  Array rounded_copy;               ///< The 16-bit value, if an update should write it too.
  std::weak_ptr<ShardOwner> owner;  ///< A buffer has none.
  size_t index = 0;
};

/// Null for a tensor that is not distributed.
inline Shard* shard_of(const TensorImpl& impl) { return impl.leaf == nullptr ? nullptr : impl.leaf->shard.get(); }
/// The owner of a distributed parameter. Throws if its `Parallel` has been destroyed.
std::shared_ptr<ShardOwner> owner_of(const TensorImpl& impl);
/// Calls a collective method once on each owner among `tensors`, in order of appearance.
void for_each_owner(const std::vector<Tensor>& tensors, void (ShardOwner::*method)());

/// Makes the values ready for the user to read or edit, and returns them. Inside a pass of the model this counts as an
/// operation on a ZeRO-3 weight. Outside a pass one rank may ask alone, so it throws rather than start an all-gather.
const Array& expose_values(const Tensor& tensor, std::string_view op);

/// The shape of the whole tensor.
Shape global_shape(const TensorImpl& impl);

}  // namespace tessera::detail
