#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "../autograd/serialize.h"
#include "../autograd/tensor.h"

namespace tessera {

namespace detail {
struct GroupUpdate;
struct OptimizerAccess;
struct OptimizerState;
}  // namespace detail

namespace optim {

/// The factor on a starting rate at a step, counted from 0. Any such function is a schedule.
using Schedule = std::function<double(int64_t step)>;

/// Parameters with settings of their own. Unset ones are the optimizer's.
struct ParamGroup {
  std::vector<Tensor> params;
  std::optional<double> lr{};
  std::optional<double> weight_decay{};
  Schedule schedule{};  ///< An LRScheduler follows this in place of its own.
};

/// What an optimizer is given: one list of parameters, or groups.
class ParamGroups {
 public:
  ParamGroups(std::vector<Tensor> params) : groups_{{.params = std::move(params)}} {}
  ParamGroups(std::initializer_list<Tensor> params) : groups_{{.params = params}} {}
  ParamGroups(std::vector<ParamGroup> groups) : groups_(std::move(groups)) {}
  ParamGroups(std::initializer_list<ParamGroup> groups) : groups_(groups) {}

  const std::vector<ParamGroup>& groups() const { return groups_; }

 private:
  std::vector<ParamGroup> groups_;
};

struct StepOptions {
  /// Multiplies the gradients by min(1, clip_norm / (norm + 1e-6)) as they are applied; `grad()` is left as it was.
  /// Infinity only measures the norm.
  std::optional<double> clip_norm{};
  bool clip_per_group = false;
};

/// Scalars on the parameters' device, so that a step never waits for it. A step measures the gradients when it clips
/// them or they came from a scaler; otherwise the norms are undefined and it is never skipped.
struct StepResult {
  Tensor skipped;    ///< bool: a measured gradient was not finite, so no weight, state or step count changed.
  Tensor grad_norm;  ///< f64: over all groups, unscaled, before clipping.
  std::vector<Tensor> group_norms;
};

/// Parameters that are frozen or have no gradient are left alone. To write one, derive from CustomOptimizer.
class Optimizer {
 public:
  virtual ~Optimizer();
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;

  StepResult step(const StepOptions& options = {});
  /// Makes every gradient undefined.
  void zero_grad();

  void add_param_group(const ParamGroup& group);
  /// With every setting filled in.
  const std::vector<ParamGroup>& param_groups() const;
  std::vector<Tensor> parameters() const;

  double lr(size_t group = 0) const;
  /// For one group, or all.
  void set_lr(double lr, std::optional<size_t> group = {});
  void set_weight_decay(double weight_decay, std::optional<size_t> group = {});

  /// A copy: "state.I.NAME" for parameter I, counted across groups, and "param_groups.G.lr" and ".weight_decay".
  StateDict state_dict() const;
  /// Throws InputError, having changed nothing, if the state is incomplete or is for other parameters.
  void load_state_dict(const StateDict& state);

 protected:
  Optimizer(const ParamGroups& params, double lr, double weight_decay = 0);

 private:
  friend struct detail::OptimizerAccess;

  virtual void update_group(const detail::GroupUpdate& group) = 0;

  std::unique_ptr<detail::OptimizerState> state_;
};

/// Scales the gradients in place by min(1, max_norm / (norm + 1e-6)), and returns their norm before that, unscaled, as
/// an f64 scalar. `StepOptions::clip_norm` does the same without the extra pass.
Tensor clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm);

}  // namespace optim
}  // namespace tessera
