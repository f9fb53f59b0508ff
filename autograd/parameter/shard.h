#pragma once

#include <memory>

#include "autograd/engine/tensor_impl.h"
#include "core/array/placement.h"

// A tensor that is spread over ranks, as autograd, modules, optimizers and checkpoints see it.
namespace tessera::detail {

/// Manages the values and gradients of the parameters that it has spread. `index` is the shard's.
class ShardOwner {
 public:
  virtual ~ShardOwner() = default;

  /// The value is about to be used, and `awaits_owner` is set. Unless `is_for_operation`, the user asks for the
  /// values themselves, to read or edit them.
  virtual void provide_value(size_t index, bool is_for_operation) = 0;
  /// The backward pass that is starting will reach this parameter.
  virtual void expect_gradient(size_t index) = 0;
  /// The local gradient is about to be written.
  virtual void provide_gradient_buffer(size_t index) = 0;
  /// The pass has nothing more for this parameter.
  virtual void gradient_complete(size_t index) = 0;

  /// A step that is being recorded uses one of its parameters.
  virtual void join_recording() = 0;

  // Collectives, which do nothing if there is nothing to do.
  /// Brings the owned gradients up to date.
  virtual void finish_gradients() = 0;
  /// Brings the owned weights up to date with in-place edits of the values. Call it before reading or writing them.
  virtual void absorb_edits() = 0;
  /// Starts to bring the values up to date with the owned weights, after an update that also wrote the rounded copies.
  virtual void publish_weights() = 0;
  /// The same after anything else has written the owned weights.
  virtual void reload_weights() = 0;
};

/// The arrays are flat and cover the owned range, which may be empty.
struct Shard {
  Placement placement;
  Array weight;        ///< In full precision; on the host if offloaded.
  Array rounded_copy;  ///< The 16-bit value, if an update should write it too.
  Array grad;          ///< Reduced, at the leaf's `grad_scale`. Its contents count only while `has_grad`.
  bool has_grad = false;
  bool gradient_is_local = false;   ///< The leaf's own gradient is the reduced one.
  std::weak_ptr<ShardOwner> owner;  ///< Never set for a buffer.
  size_t index = 0;
};

/// Null for a tensor that is not spread.
inline Shard* shard_of(const TensorImpl& impl) { return impl.leaf == nullptr ? nullptr : impl.leaf->shard.get(); }
/// Of a spread parameter. Throws if its `Parallel` is gone.
std::shared_ptr<ShardOwner> owner_of(const TensorImpl& impl);
/// Calls a collective method once on each owner among `tensors`, in order of appearance.
void for_each_owner(const std::vector<Tensor>& tensors, void (ShardOwner::*method)());

/// `array_of` for values that go to the user. One rank may ask for those alone, so this starts no gather outside a
/// pass.
const Array& exposed_array_of(const Tensor& tensor, std::string_view op);

/// The shape of the whole tensor.
Shape global_shape(const TensorImpl& impl);

}  // namespace tessera::detail
