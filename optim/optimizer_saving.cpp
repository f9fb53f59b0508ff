#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "autograd/ops/creation.h"
#include "core/array/array_ops.h"
#include "optim/gradient_norms.h"
#include "optim/optimizer_state.h"
#include "optim/state_reader.h"

// Beside the state itself, a saved optimizer counts each parameter's entries. State that has gone missing can then be
// told from that of a parameter which has not been updated yet.
namespace tessera {

using namespace detail;

Shape detail::saved_state_shape(const Tensor& parameter) {
  const Shape shape = global_shape(impl_of(parameter));
  return shape.empty() ? Shape{1} : shape;
}

Shape detail::owned_state_shape(const Tensor& parameter) {
  const Shard* shard = shard_of(impl_of(parameter));
  return shard != nullptr ? shard->weight.shape() : saved_state_shape(parameter);
}

std::vector<std::vector<StateEntry>> detail::describe_state(const OptimizerState& state) {
  using Json = nlohmann::json;
  std::vector<Tensor> parameters;
  Json known = Json::array();
  for (const ParameterSlot& slot : state.slots) {
    parameters.push_back(slot.parameter);
    Json& entries = known.emplace_back(Json::array());
    // Only a rank that updates some of the parameter has current scalars.
    if (owned_state_shape(slot.parameter).numel() == 0) continue;
    for (const auto& [name, value] : slot.state) {
      Json& entry = entries.emplace_back(Json::array({name, value.dtype()}));
      if (value.rank() > 0) continue;
      const Tensor scalar = wrap(value);
      entry.push_back(is_floating_point(value.dtype()) ? Json(scalar.item<double>()) : Json(scalar.item<int64_t>()));
    }
  }
  for (Group* group : groups_of(parameters)) {
    std::string mine;
    Json::to_cbor(known, mine);
    for (const std::string& bytes : group->all_gather_bytes(mine)) {
      const Json theirs = Json::from_cbor(bytes);
      for (size_t index = 0; index < known.size(); ++index) {
        const Shard* shard = shard_of(impl_of(parameters[index]));
        if (known[index].empty() && shard != nullptr && shard->placement.group.get() == group)
          known[index] = theirs.at(index);
      }
    }
  }

  std::vector<std::vector<StateEntry>> described(known.size());
  for (size_t index = 0; index < known.size(); ++index) {
    for (const Json& entry : known[index]) {
      StateEntry& added = described[index].emplace_back(StateEntry{entry[0], entry[1].get<DType>(), {}});
      if (entry.size() > 2)
        added.scalar = entry[2].is_number_float() ? Scalar(entry[2].get<double>()) : Scalar(entry[2].get<int64_t>());
    }
  }
  return described;
}

void detail::apply_settings(optim::Optimizer& optimizer, const std::vector<GroupSettings>& settings) {
  for (size_t group = 0; group < settings.size(); ++group) {
    optimizer.set_lr(settings[group].initial_lr, group);
    set_current_lr(OptimizerAccess::state(optimizer), group, settings[group].lr);
    optimizer.set_weight_decay(settings[group].weight_decay, group);
  }
}

namespace optim {

namespace {

constexpr const char* counts_key = "state_counts";

std::string setting_key(size_t group, std::string_view name) { return text("param_groups.{}.{}", group, name); }
std::string state_prefix(size_t parameter) { return text("state.{}.", parameter); }

Tensor whole_state(const ParameterSlot& slot, const StateEntry& entry) {
  if (entry.scalar) return full({}, *entry.scalar, {.dtype = entry.dtype});
  const Shard* shard = shard_of(impl_of(slot.parameter));
  if (shard == nullptr) return wrap(clone(slot.state.at(entry.name)));
  const Array owned =
      shard->weight.numel() > 0 ? slot.state.at(entry.name) : Array::empty({0}, entry.dtype, shard->weight.device());
  return wrap(reshape(gather_to_host(shard->placement, owned), saved_state_shape(slot.parameter)));
}

Array owned_state(const Tensor& parameter, const Array& whole) {
  const Shape shape = whole.rank() == 0 ? Shape() : owned_state_shape(parameter);
  Array owned = full_array(shape, 0, whole.dtype(), common_device("load_state_dict", {parameter}));
  const Shard* shard = shard_of(impl_of(parameter));
  if (shard == nullptr || whole.rank() == 0) {
    copy_into(owned, whole);
  } else {
    take_owned(shard->placement, owned, reshape(whole, shard->placement.global_shape));
  }
  return owned;
}

double read_setting(StateReader& reader, const std::string& key) {
  const auto value = reader.take(key, {}).item<double>();
  if (!(value >= 0 && std::isfinite(value)))
    fail<InputError>("load_state_dict: '{}' is {}; it must be 0 or more", key, value);
  return value;
}

/// Saved only if a schedule has changed the rate, and then with a flag, so that one which has gone missing shows.
std::optional<double> read_initial_lr(const StateDict& state, StateReader& reader, size_t group) {
  const std::string key = setting_key(group, "initial_lr");
  const std::string flag_key = setting_key(group, "is_scheduled");
  if (!state.contains(key) && !state.contains(flag_key)) return {};
  reader.take(flag_key, {});
  return read_setting(reader, key);
}

}  // namespace

StateDict Optimizer::state_dict() const {
  StateDict saved;
  for (size_t number = 0; number < state_->groups.size(); ++number) {
    const ParamGroup& group = state_->groups[number];
    saved[setting_key(number, "lr")] = full({}, group.lr.value(), {.dtype = DType::f64});
    if (const double initial_lr = state_->initial_lrs[number]; initial_lr != group.lr) {
      saved[setting_key(number, "initial_lr")] = full({}, initial_lr, {.dtype = DType::f64});
      saved[setting_key(number, "is_scheduled")] = full({}, true);
    }
    saved[setting_key(number, "weight_decay")] = full({}, group.weight_decay.value(), {.dtype = DType::f64});
  }
  std::vector<int64_t> counts;
  for (const std::vector<StateEntry>& entries : describe_state(*state_)) {
    const ParameterSlot& slot = state_->slots[counts.size()];
    for (const StateEntry& entry : entries) saved[state_prefix(counts.size()) + entry.name] = whole_state(slot, entry);
    counts.push_back(static_cast<int64_t>(entries.size()));
  }
  saved[counts_key] = from_vector(counts);
  return saved;
}

void Optimizer::load_state_dict(const StateDict& state) {
  StateReader reader(state);
  std::vector<GroupSettings> settings;
  for (size_t number = 0; number < state_->groups.size(); ++number) {
    const double lr = read_setting(reader, setting_key(number, "lr"));
    settings.push_back({.lr = lr,
                        .initial_lr = read_initial_lr(state, reader, number).value_or(lr),
                        .weight_decay = read_setting(reader, setting_key(number, "weight_decay"))});
  }

  const auto counts = reader.take(counts_key, {static_cast<int64_t>(state_->slots.size())}).to_vector<int64_t>();
  std::vector<std::map<std::string, Array>> loaded(counts.size());
  for (size_t index = 0; index < counts.size(); ++index) {
    const Tensor& parameter = state_->slots[index].parameter;
    const std::string prefix = state_prefix(index);
    const auto& names = state_->slots[index].rule->state_->state_names;
    for (auto entry = state.lower_bound(prefix); entry != state.end() && entry->first.starts_with(prefix); ++entry) {
      const std::string name = entry->first.substr(prefix.size());
      // Only a user's optimizer may keep a scalar under any name.
      const bool is_scalar = names ? name == "step" : reader.take(entry->first).dim() == 0;
      const Tensor& whole = reader.take(entry->first, is_scalar ? Shape() : saved_state_shape(parameter));
      loaded[index][name] = owned_state(parameter, array_of(whole));
    }
    if (std::cmp_not_equal(loaded[index].size(), counts[index])) {
      fail<InputError>("load_state_dict: '{}*' has {} entries, but was saved with {}", prefix, loaded[index].size(),
                       counts[index]);
    }
    for (const std::string& name : names&& counts[index] > 0 ? *names : std::vector<std::string>())
      reader.take(prefix + name);
    if (names && counts[index] > 0 && loaded[index].size() != names->size()) {
      fail<InputError>(
          "load_state_dict: '{}*' has {} entries, and this optimizer keeps {}; it was saved by another kind", prefix,
          counts[index], names->size());
    }
  }
  reader.require_all_taken();

  apply_settings(*this, settings);
  for (size_t index = 0; index < loaded.size(); ++index) state_->slots[index].state = std::move(loaded[index]);
}

}  // namespace optim
}  // namespace tessera
