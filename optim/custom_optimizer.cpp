#include "optim/custom_optimizer.h"

#include "autograd/modes.h"
#include "autograd/parameter/shard.h"
#include "core/array/array_ops.h"
#include "optim/optimizer_state.h"

namespace tessera::optim {

using namespace detail;

Tensor ParameterUpdate::state(const std::string& name) {
  const Array& values = slot_->state_like(name, owned_state_shape(slot_->parameter), weight.dtype(), weight.device());
  return wrap(reshape(values, weight.shape()));
}

Tensor ParameterUpdate::scalar_state(const std::string& name) {
  return wrap(slot_->state_like(name, {}, DType::f64, weight.device()));
}

void CustomOptimizer::update_group(const GroupUpdate& group) {
  const DetectAnomalyGuard overflows_are_undone(false);
  for (const PieceUpdate& piece : group.pieces) {
    // The host does not know whether this step is skipped, so the update always runs and the device undoes it.
    const bool may_skip = group.skip.defined();
    const Array weight_before = may_skip ? clone(piece.weight) : Array();
    std::map<std::string, Array> state_before;
    for (const auto& [name, value] : piece.slot->state) {
      if (may_skip) state_before[name] = clone(to_device(value, piece.weight.device()));
    }

    ParameterUpdate parameter;
    const Shard* shard = shard_of(impl_of(piece.slot->parameter));
    const Shape shape =
        shard != nullptr && shard->placement.is_whole ? shard->placement.global_shape : piece.weight.shape();
    const Array weight = reshape(piece.weight, shape);
    const Array grad = reshape(piece.grad, shape);
    parameter.weight = wrap(weight);
    parameter.grad =
        wrap(piece.multiplier.defined() ? map(Fn::mul, {grad, piece.multiplier}, grad.dtype(), grad.dtype()) : grad);
    parameter.lr = wrap(group.lr);
    parameter.weight_decay = group.weight_decay;
    parameter.slot_ = piece.slot;
    update(parameter);
    if (const Array& result = array_of(parameter.weight, "update"); result.storage() != piece.weight.storage()) {
      wrap(weight).copy_(parameter.weight);
    }

    if (may_skip) {
      map_into(piece.weight, Fn::where, {group.skip, weight_before, piece.weight});
      for (auto& [name, value] : piece.slot->state) {
        value = to_device(value, piece.weight.device());
        map_into(value, Fn::where,
                 {group.skip, state_before.contains(name) ? Operand(state_before[name]) : Operand(0), value});
      }
    }
    if (piece.rounded_copy.defined()) copy_into(piece.rounded_copy, piece.weight);
  }
}

}  // namespace tessera::optim
