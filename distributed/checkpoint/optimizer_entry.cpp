#include <array>
#include <cmath>
#include <utility>

#include "autograd/leaf.h"
#include "autograd/shard.h"
#include "core/array_ops.h"
#include "core/fail.h"
#include "distributed/checkpoint/entries.h"
#include "distributed/checkpoint/parts.h"
#include "optim/gradient_norms.h"
#include "optim/optimizer_state.h"

// "settings" has each group's rate and decay. For each parameter P, "parameters.P" has its group and the number of its
// entries "state.P.NAME", so that state which has gone missing differs from that of a parameter not yet updated.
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

std::vector<double> settings_of(const optim::Optimizer& optimizer) {
  std::vector<double> settings;
  for (const optim::ParamGroup& group : optimizer.param_groups()) {
    settings.insert(settings.end(), {group.lr.value(), group.weight_decay.value()});
  }
  return settings;
}

Shape settings_shape(const optim::Optimizer& optimizer) { return {std::ssize(optimizer.param_groups()), 2}; }

void apply_settings(optim::Optimizer& optimizer, const std::vector<double>& settings) {
  for (size_t group = 0; group < settings.size() / 2; ++group) {
    optimizer.set_lr(settings[2 * group], group);
    optimizer.set_weight_decay(settings[(2 * group) + 1], group);
  }
}

void save_optimizer(optim::Optimizer& optimizer, const EntryContext& context, Snapshot& snapshot) {
  OptimizerState& state = OptimizerAccess::state(optimizer);
  const std::vector<SavedParameter> parameters = saved_parameters(state, context);
  for (const SavedParameter& parameter : parameters) placement_in(context.group, parameter.slot->parameter);
  const std::vector<std::vector<StateEntry>> described = describe_state(state);

  const std::vector<double> settings = settings_of(optimizer);
  snapshot.add_whole(context.key("settings"), Array::borrow(settings.data(), settings_shape(optimizer), DType::f64));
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
  const auto settings =
      wrap(reader.read(context.key("settings"), whole_placement(settings_shape(optimizer)))).to_vector<double>();
  for (const double value : settings) {
    if (!std::isfinite(value) || value < 0) {
      fail<InputError>("{} has a rate or decay of {}; it must be 0 or more", reader.where(context.name), value);
    }
  }
  const Device device = common_device("checkpoint", optimizer.parameters());

  // First, so that a scheduler has the last word on the rates.
  load.attempts.push_front(
      {.apply = [&optimizer, settings] { apply_settings(optimizer, settings); },
       .undo = [&optimizer, before = settings_of(optimizer)] { apply_settings(optimizer, before); }});
  // Before the modules: a 16-bit parameter gets its master at its first update, and the saved bits need it now.
  load.commits.emplace_front([&state, device, states = std::move(states)] {
    for (size_t index = 0; index < states.size(); ++index) {
      ParameterSlot& slot = state.slots[index];
      TensorImpl& parameter = impl_of(slot.parameter);
      if (shard_of(parameter) == nullptr && parameter.requires_grad && is_16_bit(parameter.value.dtype())) {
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
