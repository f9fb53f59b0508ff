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

/// Maps a step, counted from 0, to a factor on the initial learning rate.
using Schedule = std::function<double(int64_t step)>;

/// Parameters with their own settings. Settings that are not given come from the optimizer.
struct ParamGroup {
  std::vector<Tensor> params;
  std::optional<double> lr{};
  std::optional<double> weight_decay{};
  Schedule schedule{};  ///< If set, an LRScheduler uses this schedule for the group instead of its own.
};

/// An optimizer's first argument: a list of parameters, or a list of groups.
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
  /// Multiplies the gradients by min(1, clip_norm / (norm + 1e-6)) as they are applied, and leaves `grad()` unchanged.
  /// Pass infinity to measure the norm without clipping.
  std::optional<double> clip_norm{};
  bool clip_per_group = false;
};

/// The result of a step, as scalars on the parameters' device, so that the step need not synchronise. Gradients are
/// measured only if they are clipped or came from a scaler. Otherwise the norms are undefined and no step is skipped.
struct StepResult {
  Tensor skipped;    ///< A bool, true if a gradient was not finite. Then no weight, state or step count changed.
  Tensor grad_norm;  ///< The unscaled f64 norm over all groups, before clipping.
  std::vector<Tensor> group_norms;
};

/// The base class of optimizers. It skips parameters that are frozen or have no gradient. To write your own, derive
/// from CustomOptimizer.
class Optimizer {
 public:
  virtual ~Optimizer();
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;

  StepResult step(const StepOptions& options = {});
  /// Makes every gradient undefined, like PyTorch's `set_to_none=True`.
  void zero_grad();

  void add_param_group(const ParamGroup& group);
  /// Returns the groups, with every setting filled in.
  const std::vector<ParamGroup>& param_groups() const;
  std::vector<Tensor> parameters() const;

  double lr(size_t group = 0) const;
  /// Sets the learning rate of one group, or of all.
  void set_lr(double lr, std::optional<size_t> group = {});
  void set_weight_decay(double weight_decay, std::optional<size_t> group = {});

  /// Returns a copy of the state. Its keys are "state.I.NAME" for parameter I, counted across groups, and
  /// "param_groups.G.lr" and "param_groups.G.weight_decay" for group G.
  StateDict state_dict() const;
  /// Throws InputError, and changes nothing, if the state is incomplete or belongs to other parameters.
  void load_state_dict(const StateDict& state);

 protected:
  Optimizer(const ParamGroups& params, double lr, double weight_decay = 0);

 private:
  friend struct detail::OptimizerAccess;

  virtual void update_group(const detail::GroupUpdate& group) = 0;

  std::unique_ptr<detail::OptimizerState> state_;
};

/// Scales the gradients in place by min(1, max_norm / (norm + 1e-6)). Returns their unscaled norm before clipping, as
/// an f64 scalar. `StepOptions::clip_norm` does the same without an extra pass over the gradients.
Tensor clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm);

}  // namespace optim
}  // namespace tessera
