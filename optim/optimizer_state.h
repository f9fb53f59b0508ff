#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "core/array/array.h"
#include "core/ops/ops.h"
#include "core/scalar.h"
#include "optim/optimizer.h"

namespace tessera::detail {

/// The shape of elementwise state: as it is saved, and as this rank keeps it.
Shape saved_state_shape(const Tensor& parameter);
Shape owned_state_shape(const Tensor& parameter);

/// What an optimizer remembers about one parameter.
struct ParameterSlot {
  Tensor parameter;
  /// Scalars, and arrays like the owned weights, which have at least one dimension.
  std::map<std::string, Array> state;
  bool was_distributed = false;  ///< When the optimizer was made.
  /// Whose rule updates it: the optimizer that has the slot, or a part of that one.
  optim::Optimizer* rule = nullptr;

  /// Starts as zeros, and follows the parameter to another dtype or device.
  const Array& state_like(const std::string& name, const Shape& shape, DType dtype, Device device);
};

/// One parameter's part in a step. The arrays are row-major, and follow the contract of the updates in core/ops/ops.h.
struct PieceUpdate {
  ParameterSlot* slot;
  Array weight;
  Array rounded_copy;
  Array grad;  ///< Undefined if there is none, which happens only under `joins_every_update`.
  Array multiplier;

  const Array& state(const std::string& name) const {
    return slot->state_like(name, owned_state_shape(slot->parameter), weight.dtype(), weight.device());
  }
};

struct GroupUpdate {
  std::vector<PieceUpdate> pieces;  ///< At least one, and none empty unless `joins_every_update`.
  Array lr;
  Array skip;
  double weight_decay;

  /// The operands of an update, with a parameter for each piece. The optimizer adds its state.
  op::UpdateOperands operands() const;
};

struct OptimizerState {
  double default_lr;
  double default_weight_decay;
  /// What each parameter has once it has been updated; unset for a user's optimizer, where that is unknown.
  std::optional<std::vector<std::string>> state_names;
  /// The update has collectives, so a rank gets a piece of each trainable distributed parameter, with or without a
  /// gradient.
  bool joins_every_update = false;
  std::vector<optim::ParamGroup> groups;
  /// Each group's rate as the user last set it. A schedule starts from these, and changes only those in `groups`.
  std::vector<double> initial_lrs;
  std::vector<Array> device_lrs;                              ///< Made at a group's first step.
  std::deque<ParameterSlot> slots;                            ///< In the order of the groups.
  std::shared_ptr<void> lifetime = std::make_shared<char>();  ///< Tells recordings that the optimizer lives.
};

/// Sets the rate that steps use, and leaves the initial one.
void set_current_lr(OptimizerState& state, size_t group, double lr);

/// What is saved of a group.
struct GroupSettings {
  double lr;
  double initial_lr;
  double weight_decay;
};

void apply_settings(optim::Optimizer& optimizer, const std::vector<GroupSettings>& settings);

/// What a parameter's state holds, as all ranks see it.
struct StateEntry {
  std::string name;
  DType dtype;
  std::optional<Scalar> scalar;  ///< Unset for elementwise state.
};

/// Per parameter. A rank that owns none of a parameter keeps no state for it, so with distributed ones this is a
/// collective.
std::vector<std::vector<StateEntry>> describe_state(const OptimizerState& state);

struct MeasuredStep {
  optim::StepResult result;
  Array squared_norms;  ///< Per parameter, if the step measured them.
};

struct OptimizerAccess {
  static OptimizerState& state(const optim::Optimizer& optimizer) { return *optimizer.state_; }
  static MeasuredStep step(optim::Optimizer& optimizer, const optim::StepOptions& options, bool must_measure);
};

}  // namespace tessera::detail
