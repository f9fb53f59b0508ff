#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "core/array.h"
#include "optim/optimizer.h"

namespace tessera::detail {

/// What an optimizer remembers about one parameter.
struct ParameterSlot {
  Tensor parameter;
  std::map<std::string, Array> state;

  /// Starts as zeros, and follows the parameter to another dtype or device.
  const Array& state_like(const std::string& name, const Shape& shape, DType dtype, Device device);
};

/// One parameter's part in a step. The arrays are row-major, and follow the contract of the updates in core/ops.h.
struct PieceUpdate {
  ParameterSlot* slot;
  Array weight;
  Array rounded_copy;
  Array grad;
  Array multiplier;

  const Array& state(const std::string& name) const {
    return slot->state_like(name, weight.shape(), weight.dtype(), weight.device());
  }
};

struct GroupUpdate {
  std::vector<PieceUpdate> pieces;  ///< At least one, and none empty.
  Array lr;
  Array skip;
  double weight_decay;

  /// The inputs of an update launch.
  std::vector<Array> inputs() const;
};

struct OptimizerState {
  double default_lr;
  double default_weight_decay;
  /// What each parameter has once it has been updated; unset for a user's optimizer, where that is unknown.
  std::optional<std::vector<std::string>> state_names;
  std::vector<optim::ParamGroup> groups;
  std::vector<Array> device_lrs;    ///< Made at a group's first step.
  std::deque<ParameterSlot> slots;  ///< In the order of the groups.
};

struct MeasuredStep {
  optim::StepResult result;
  Array squared_norms;  ///< Per parameter, if the step measured them.
};

struct OptimizerAccess {
  static OptimizerState& state(const optim::Optimizer& optimizer) { return *optimizer.state_; }
  static MeasuredStep step(optim::Optimizer& optimizer, const optim::StepOptions& options, bool must_measure);
};

}  // namespace tessera::detail
