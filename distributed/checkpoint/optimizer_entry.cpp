#include <array>
#include <cmath>
#include <utility>

#include "autograd/parameter/leaf.h"
#include "autograd/parameter/shard.h"
#include "core/array/array_ops.h"
#include "core/errors/fail.h"
#include "distributed/checkpoint/entries.h"
#include "distributed/checkpoint/parts.h"
#include "optim/gradient_norms.h"
#include "optim/optimizer_state.h"

// "settings" has each group's rate and decay, and the optional "initial_lrs" its rate before any schedule. For each
// parameter P, "parameters.P" has its group and the number of its entries "state.P.NAME", so that state which has gone
// missing differs from that of a parameter not yet updated.
namespace tessera::detail {
namespace {

struct SavedParameter {
  std::string name;
  int64_t group;
  ParameterSlot* slot;

  std::string record_key() const { return "parameters." + name; }
  std::string state_prefix() const { return "state." + name + '.'; }
};

/// A parameter of no added module goes by its number.
std::vector<SavedParameter> saved_parameters(OptimizerState& state, const EntryContext& context) {
  std::vector<SavedParameter> parameters;
  for (size_t group = 0; group < state.groups.size(); ++group) {
    for (const Tensor& tensor : state.groups[group].params) {
      const size_t number = parameters.size();
      const auto named = context.parameter_names->find(&impl_of(tensor));
      parameters.push_back({.name = named != context.parameter_names->end() ? named->second : text("#{}", number),
                            .group = static_cast<int64_t>(group),
                            .slot = &state.slots[number]});
    }
  }
  return parameters;
}

Placement state_placement(const EntryContext& context, const Tensor& parameter) {
  Placement placement = placement_in(context.group, parameter);
  placement.global_shape = saved_state_shape(parameter);
  return placement;
}

std::vector<GroupSettings> settings_of(const OptimizerState& state) {
  std::vector<GroupSettings> settings;
  settings.reserve(state.groups.size());
  for (const optim::ParamGroup& group : state.groups) {
    settings.push_back({group.lr.value(), state.initial_lrs[settings.size()], group.weight_decay.value()});
  }
  return settings;
}

void save_settings(const OptimizerState& state, const EntryContext& context, Snapshot& snapshot) {
  std::vector<double> pairs;
  for (const GroupSettings& group : settings_of(state)) pairs.insert(pairs.end(), {group.lr, group.weight_decay});
  const int64_t groups = std::ssize(state.groups);
  snapshot.add_whole(context.key("settings"), Array::borrow(pairs.data(), {groups, 2}, DType::f64));
  snapshot.add_whole(context.key("initial_lrs"), Array::borrow(state.initial_lrs.data(), {groups}, DType::f64));
}

std::vector<GroupSettings> read_settings(int64_t groups, const EntryContext& context, CheckpointReader& reader) {
  const auto read = [&](const std::string& name, const Shape& shape) {
    std::vector<double> values = wrap(reader.read(context.key(name), whole_placement(shape))).to_vector<double>();
    for (const double value : values) {
      if (std::isfinite(value) && value >= 0) continue;
      fail<InputError>("{} has a rate or decay of {}; it must be 0 or more", reader.where(context.name), value);
    }
    return values;
  };
  const std::vector<double> pairs = read("settings", {groups, 2});
  const std::vector<double> initial_lrs =
      reader.contains(context.key("initial_lrs")) ? read("initial_lrs", {groups}) : std::vector<double>();
  std::vector<GroupSettings> settings;
  for (size_t group = 0; group < pairs.size() / 2; ++group) {
    const double lr = pairs[2 * group];
    settings.push_back({lr, initial_lrs.empty() ? lr : initial_lrs[group], pairs[(2 * group) + 1]});
  }
  return settings;
}

void save_optimizer(optim::Optimizer& optimizer, const EntryContext& context, Snapshot& snapshot) {
  OptimizerState& state = OptimizerAccess::state(optimizer);
  const std::vector<SavedParameter> parameters = saved_parameters(state, context);
  for (const SavedParameter& parameter : parameters) placement_in(context.group, parameter.slot->parameter);
  const std::vector<std::vector<StateEntry>> described = describe_state(state);

  save_settings(state, context, snapshot);
  for (size_t index = 0; index < parameters.size(); ++index) {
    const SavedParameter& parameter = parameters[index];
    const std::array<int64_t, 2> record{parameter.group, std::ssize(described[index])};
    snapshot.add_whole(context.key(parameter.record_key()), Array::borrow(record.data(), {2}, DType::i64));
    const Placement placement = state_placement(context, parameter.slot->parameter);
    for (const StateEntry& entry : described[index]) {
      const std::string key = context.key(parameter.state_prefix() + entry.name);
      if (entry.scalar) {
        snapshot.add_whole(key, full_array({}, *entry.scalar, entry.dtype, Device::cpu()));
        continue;
      }
      const auto owned = parameter.slot->state.find(entry.name);
      const bool has_state = owned != parameter.slot->state.end();
      if (!has_state && snapshot.saves(placement)) fail("checkpoint: other ranks have '{}', but this one has not", key);
      snapshot.add(key, entry.dtype, placement, has_state ? owned->second : Array());
    }
  }
}

std::map<std::string, Array> read_state(const SavedParameter& parameter, const EntryContext& context,
                                        CheckpointReader& reader) {
  const std::string where = reader.where(context.name);
  const auto record = wrap(reader.read(context.key(parameter.record_key()), whole_placement({2}))).to_vector<int64_t>();
  if (record[0] != parameter.group) {
    fail<InputError>("{}: '{}' was saved in group {}, and is now in group {}", where, parameter.name, record[0],
                     parameter.group);
  }
  const std::string prefix = context.key(parameter.state_prefix());
  const std::set<std::string> names = reader.keys_under(prefix);
  if (std::cmp_not_equal(names.size(), record[1])) {
    fail<InputError>("{}: '{}' has {} entries, but was saved with {}", where, parameter.name, names.size(), record[1]);
  }
  const auto& expected = OptimizerAccess::state(*parameter.slot->rule).state_names;
  if (!names.empty() && expected && names != std::set(expected->begin(), expected->end())) {
    fail<InputError>("{}: the state of '{}' was saved by another kind of optimizer", where, parameter.name);
  }

  const Tensor& tensor = parameter.slot->parameter;
  std::map<std::string, Array> loaded;
  for (const std::string& name : names) {
    loaded[name] =
        reader.tensor(prefix + name).shape.empty()
            ? reader.read_whole(prefix + name)
            : reshape(reader.read(prefix + name, state_placement(context, tensor)), owned_state_shape(tensor));
  }
  return loaded;
}

void stage_optimizer(optim::Optimizer& optimizer, const EntryContext& context, CheckpointReader& reader,
                     StagedLoad& load) {
  OptimizerState& state = OptimizerAccess::state(optimizer);
  const std::vector<SavedParameter> parameters = saved_parameters(state, context);
  std::vector<std::map<std::string, Array>> states;
  states.reserve(parameters.size());
  for (const SavedParameter& parameter : parameters) states.push_back(read_state(parameter, context, reader));
  if (const size_t saved = reader.keys_under(context.key("parameters.")).size(); saved != parameters.size()) {
    fail<InputError>("{} has {} parameters, and this optimizer has {}", reader.where(context.name), saved,
                     parameters.size());
  }
  const std::vector<GroupSettings> settings = read_settings(std::ssize(state.groups), context, reader);
  const Device device = common_device("checkpoint", optimizer.parameters());

  // First, so that a scheduler has the last word on the rates.
  load.attempts.push_front({.apply = [&optimizer, settings] { apply_settings(optimizer, settings); },
                            .undo = [&optimizer, before = settings_of(state)] { apply_settings(optimizer, before); }});
  // Before the modules: a 16-bit parameter gets its master at its first update, and the saved bits need it now.
  load.commits.emplace_front([&state, device, states = std::move(states)] {
    for (size_t index = 0; index < states.size(); ++index) {
      ParameterSlot& slot = state.slots[index];
      TensorImpl& parameter = impl_of(slot.parameter);
      if (shard_of(parameter) == nullptr && parameter.requires_grad && is_low_precision(parameter.value.dtype())) {
        updatable_value(parameter);
      }
      slot.state.clear();
      for (const auto& [name, values] : states[index]) slot.state[name] = to_device(values, device);
    }
  });
}

}  // namespace

CheckpointEntry optimizer_entry(optim::Optimizer& optimizer) {
  return {.kind = "optimizer",
          .save = std::bind_front(save_optimizer, std::ref(optimizer)),
          .stage = std::bind_front(stage_optimizer, std::ref(optimizer))};
}

}  // namespace tessera::detail
