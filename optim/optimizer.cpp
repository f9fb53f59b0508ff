#include "optim/optimizer.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "autograd/modes.h"
#include "autograd/parameter/leaf.h"
#include "core/array/array_ops.h"
#include "core/errors/require.h"
#include "core/graph/recording.h"
#include "optim/gradient_norms.h"
#include "optim/optimizer_state.h"

namespace tessera {
namespace detail {
namespace {

struct Correction {
  MeasuredStep step;
  Array skip;
  Array multipliers;  ///< Per parameter.
};

Correction measure_and_clip(const OptimizerState& state, const std::vector<Tensor>& parameters, Device device,
                            const optim::StepOptions& options) {
  const auto [squares, multipliers] = measure_gradients(parameters, device);
  const Array norm = norm_of(squares);
  const Array skip = map(Fn::eq, {map(Fn::is_finite, {norm}), 0}, DType::boolean);
  optim::StepResult result{.skipped = wrap(skip), .grad_norm = wrap(norm)};

  const bool clips = options.clip_norm && std::isfinite(*options.clip_norm);
  const auto clip = [&](const Array& factors, const Array& by_norm) {
    map_into(factors, Fn::mul, {factors, clip_factor(by_norm, *options.clip_norm)});
  };
  int64_t first = 0;
  for (const optim::ParamGroup& group : state.groups) {
    const auto count = static_cast<int64_t>(group.params.size());
    const Array group_norm = state.groups.size() == 1 ? norm : norm_of(squares.narrow(0, first, count));
    result.group_norms.push_back(wrap(group_norm));
    if (clips && options.clip_per_group) clip(multipliers.narrow(0, first, count), group_norm);
    first += count;
  }
  if (clips && !options.clip_per_group) clip(multipliers, norm);
  return {{std::move(result), squares}, skip, multipliers};
}

bool takes_part(const ParameterSlot& slot) {
  if (const Array grad = owned_gradient(slot.parameter); grad.defined() && grad.numel() > 0) return true;
  return OptimizerAccess::state(*slot.rule).joins_every_update && slot.was_distributed &&
         slot.parameter.requires_grad();
}

PieceUpdate piece_of(ParameterSlot& slot) {
  TensorImpl& impl = impl_of(slot.parameter);
  const Array& grad = impl.leaf->sink->owned();
  if (const Shard* shard = shard_of(impl)) return {&slot, shard->weight, shard->rounded_copy, grad, {}};
  return {.slot = &slot,
          .weight = contiguous(updatable_value(impl)),
          .rounded_copy = impl.leaf->master.defined() && impl.value.is_contiguous() ? impl.value : Array(),
          .grad = grad};
}

/// A leaf that is not row-major was updated in a copy.
void finish(const PieceUpdate& piece) {
  TensorImpl& impl = impl_of(piece.slot->parameter);
  if (shard_of(impl) != nullptr) return;
  if (!impl.value.is_contiguous()) copy_into(impl.value, piece.weight);
  mark_master_current(impl);
}

/// The rates are on the device, and optimizer state that is replaced is freed, so neither needs to be declared.
void declare_optimizer(const OptimizerState& state) {
  graphs::track(state.lifetime, [&state](graphs::HostState& host) {
    host.reads([&state] { return state.groups.size(); });
    // By index, as adding a group moves the others.
    for (size_t group = 0; group < state.groups.size(); ++group)  // NOLINT(modernize-loop-convert)
      host.reads([&state, group] { return state.groups[group].weight_decay; });
  });
}

size_t checked_group(std::string_view op, const OptimizerState& state, size_t group) {
  if (group >= state.groups.size())
    fail("{}: there is no group {}; the optimizer has {}", op, group, state.groups.size());
  return group;
}

}  // namespace

void set_current_lr(OptimizerState& state, size_t group, double lr) {
  graphs::refuse("set_lr", "a replay would keep this rate; call it between steps, or call LRScheduler::step");
  require_non_negative("set_lr", "lr", lr);
  if (state.groups[group].lr == lr) return;
  state.groups[group].lr = lr;
  if (state.device_lrs[group].defined()) fill(state.device_lrs[group], lr);
}

const Array& ParameterSlot::state_like(const std::string& name, const Shape& shape, DType dtype, Device device) {
  Array& held = state[name];
  held = held.defined() ? cast(to_device(held, device), dtype) : full_array(shape, 0, dtype, device);
  if (held.shape() != shape)
    fail("step: optimizer state '{}' has shape {}, where {} is needed", name, held.shape(), shape);
  return held;
}

op::UpdateOperands GroupUpdate::operands() const {
  op::UpdateOperands operands{.lr = lr, .skip = skip};
  operands.parameters.reserve(pieces.size());
  for (const PieceUpdate& piece : pieces) {
    operands.parameters.push_back(
        {.gradient = piece.grad, .multiplier = piece.multiplier, .weight = piece.weight, .copy = piece.rounded_copy});
  }
  return operands;
}

MeasuredStep OptimizerAccess::step(optim::Optimizer& optimizer, const optim::StepOptions& options, bool must_measure) {
  if (options.clip_norm && !(*options.clip_norm > 0)) {
    fail("step: clip_norm is {}; it must be positive, or unset for no clipping", *options.clip_norm);
  }
  const NoGradGuard no_grad;
  const AutocastGuard no_autocast(std::nullopt);
  OptimizerState& state = *optimizer.state_;
  declare_optimizer(state);
  const std::vector<Tensor> parameters = optimizer.parameters();
  const Device device = common_device("step", parameters);
  for (const ParameterSlot& slot : state.slots) {
    if (slot.was_distributed || shard_of(impl_of(slot.parameter)) == nullptr) continue;
    fail(
        "step: this optimizer was made before '{}' was distributed across ranks; call dist::parallelize first, then "
        "make the optimizer",
        path_of(impl_of(slot.parameter).leaf->scope.get()));
  }
  for_each_owner(parameters, &ShardOwner::finish_gradients);
  for_each_owner(parameters, &ShardOwner::absorb_edits);
  const bool scaled = std::any_of(parameters.begin(), parameters.end(), [](const Tensor& parameter) {
    return parameter.requires_grad() && impl_of(parameter).leaf->sink->scale().defined();
  });

  Correction correction;
  if (must_measure || scaled || options.clip_norm) {
    correction = measure_and_clip(state, parameters, device, options);
  } else {
    correction.step.result.skipped = wrap(full_array({}, false, DType::boolean, device));
  }

  size_t index = 0;
  for (size_t number = 0; number < state.groups.size(); ++number) {
    const optim::ParamGroup& group = state.groups[number];
    Array& lr = state.device_lrs[number];
    if (!lr.defined() || lr.device() != device) lr = full_array({}, group.lr.value(), DType::f64, device);
    GroupUpdate update{.lr = lr, .skip = correction.skip, .weight_decay = group.weight_decay.value()};
    for (const size_t end = index + group.params.size(); index < end; ++index) {
      if (!takes_part(state.slots[index])) continue;
      PieceUpdate& piece = update.pieces.emplace_back(piece_of(state.slots[index]));
      if (correction.multipliers.defined())
        piece.multiplier = correction.multipliers.select(0, static_cast<int64_t>(index));
    }
    if (!update.pieces.empty()) update.pieces.front().slot->rule->update_group(update);
    std::for_each(update.pieces.begin(), update.pieces.end(), finish);
  }
  for_each_owner(parameters, &ShardOwner::publish_weights);
  return correction.step;
}

}  // namespace detail

namespace optim {

using namespace detail;

Optimizer::Optimizer(const ParamGroups& params, double lr, double weight_decay)
    : state_(std::make_unique<OptimizerState>(OptimizerState{.default_lr = lr, .default_weight_decay = weight_decay})) {
  for (const ParamGroup& group : params.groups()) add_param_group(group);
  if (state_->slots.empty()) fail("Optimizer: the list of parameters is empty");
}

Optimizer::~Optimizer() = default;

StepResult Optimizer::step(const StepOptions& options) { return OptimizerAccess::step(*this, options, false).result; }

void Optimizer::zero_grad() {
  declare_optimizer(*state_);
  for (const ParameterSlot& slot : state_->slots) slot.parameter.set_grad({});
}

void Optimizer::add_param_group(const ParamGroup& group) {
  const double lr = require_non_negative("Optimizer", "lr", group.lr.value_or(state_->default_lr));
  const double weight_decay =
      require_non_negative("Optimizer", "weight_decay", group.weight_decay.value_or(state_->default_weight_decay));
  std::unordered_set<const TensorImpl*> seen;
  for (const ParameterSlot& slot : state_->slots) seen.insert(&impl_of(slot.parameter));
  for (const Tensor& parameter : group.params) {
    const size_t index = seen.size();
    if (!seen.insert(&impl_of(parameter, "Optimizer")).second) {
      fail("Optimizer: parameter {}, of shape {}, is listed twice; each belongs to one group", index,
           parameter.shape());
    }
    if (!parameter.is_leaf() || !is_floating_point(parameter.dtype())) {
      fail("Optimizer: parameter {} ({} {}) is not a floating leaf; call requires_grad_() after any to()", index,
           parameter.shape(), parameter.dtype());
    }
  }
  state_->groups.push_back({group.params, lr, weight_decay, group.schedule});
  state_->initial_lrs.push_back(lr);
  state_->device_lrs.emplace_back();
  for (const Tensor& parameter : group.params) {
    state_->slots.push_back(
        {.parameter = parameter, .was_distributed = shard_of(impl_of(parameter)) != nullptr, .rule = this});
  }
}

const std::vector<ParamGroup>& Optimizer::param_groups() const { return state_->groups; }

std::vector<Tensor> Optimizer::parameters() const {
  std::vector<Tensor> all;
  all.reserve(state_->slots.size());
  for (const ParameterSlot& slot : state_->slots) all.push_back(slot.parameter);
  return all;
}

double Optimizer::lr(size_t group) const {
  graphs::refuse("lr", "a replay would keep this rate; read it outside, and pass it as a tensor");
  return state_->groups[checked_group("lr", *state_, group)].lr.value();
}

void Optimizer::set_lr(double lr, std::optional<size_t> group) {
  if (group) checked_group("set_lr", *state_, *group);
  for (size_t number = 0; number < state_->groups.size(); ++number) {
    if (group.value_or(number) != number) continue;
    set_current_lr(*state_, number, lr);
    state_->initial_lrs[number] = lr;
  }
}

void Optimizer::set_weight_decay(double weight_decay, std::optional<size_t> group) {
  graphs::refuse("set_weight_decay", "a replay would keep this value; call it between steps");
  require_non_negative("set_weight_decay", "weight_decay", weight_decay);
  if (group) checked_group("set_weight_decay", *state_, *group);
  for (size_t number = 0; number < state_->groups.size(); ++number) {
    if (group.value_or(number) == number) state_->groups[number].weight_decay = weight_decay;
  }
}

}  // namespace optim
}  // namespace tessera
