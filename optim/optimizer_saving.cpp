#include <cmath>
#include <utility>

#include "autograd/ops/creation.h"
#include "autograd/tensor_impl.h"
#include "core/array_ops.h"
#include "optim/optimizer_state.h"
#include "optim/state_reader.h"

// Beside the state itself, a saved optimizer counts each parameter's entries. State that has gone missing can then be
// told from that of a parameter which has not been updated yet.
namespace tessera::optim {

using namespace detail;

namespace {

constexpr const char* counts_key = "state_counts";

std::string setting_key(size_t group, std::string_view name) { return text("param_groups.{}.{}", group, name); }
std::string state_prefix(size_t parameter) { return text("state.{}.", parameter); }

double read_setting(StateReader& reader, const std::string& key) {
  const auto value = reader.take(key, {}).item<double>();
  if (!(value >= 0 && std::isfinite(value)))
    fail<InputError>("load_state_dict: '{}' is {}; it must be 0 or more", key, value);
  return value;
}

}  // namespace

StateDict Optimizer::state_dict() const {
  StateDict saved;
  for (size_t number = 0; number < state_->groups.size(); ++number) {
    const ParamGroup& group = state_->groups[number];
    saved[setting_key(number, "lr")] = full({}, group.lr.value(), {.dtype = DType::f64});
    saved[setting_key(number, "weight_decay")] = full({}, group.weight_decay.value(), {.dtype = DType::f64});
  }
  std::vector<int64_t> counts;
  for (const ParameterSlot& slot : state_->slots) {
    for (const auto& [name, value] : slot.state) saved[state_prefix(counts.size()) + name] = wrap(clone(value));
    counts.push_back(static_cast<int64_t>(slot.state.size()));
  }
  saved[counts_key] = from_vector(counts);
  return saved;
}

void Optimizer::load_state_dict(const StateDict& state) {
  StateReader reader(state);
  std::vector<std::pair<double, double>> settings;
  for (size_t number = 0; number < state_->groups.size(); ++number) {
    const double lr = read_setting(reader, setting_key(number, "lr"));
    settings.emplace_back(lr, read_setting(reader, setting_key(number, "weight_decay")));
  }

  const auto counts = reader.take(counts_key, {static_cast<int64_t>(state_->slots.size())}).to_vector<int64_t>();
  std::vector<std::map<std::string, Array>> loaded(counts.size());
  for (size_t index = 0; index < counts.size(); ++index) {
    const Tensor& parameter = state_->slots[index].parameter;
    const std::string prefix = state_prefix(index);
    for (auto entry = state.lower_bound(prefix); entry != state.end() && entry->first.starts_with(prefix); ++entry) {
      const std::string name = entry->first.substr(prefix.size());
      const bool is_scalar = reader.take(entry->first).dim() == 0;
      const Array& value = array_of(reader.take(entry->first, is_scalar ? Shape() : parameter.shape()));
      copy_into(loaded[index][name] = Array::empty(value.shape(), value.dtype(), parameter.device()), value);
    }
    if (std::cmp_not_equal(loaded[index].size(), counts[index])) {
      fail<InputError>("load_state_dict: '{}*' has {} entries, but was saved with {}", prefix, loaded[index].size(),
                       counts[index]);
    }
    const auto& names = state_->state_names;
    for (const std::string& name : names&& counts[index] > 0 ? *names : std::vector<std::string>())
      reader.take(prefix + name);
    if (names && counts[index] > 0 && loaded[index].size() != names->size()) {
      fail<InputError>(
          "load_state_dict: '{}*' has {} entries, and this optimizer keeps {}; it was saved by another kind", prefix,
          counts[index], names->size());
    }
  }
  reader.require_all_taken();

  for (size_t number = 0; number < settings.size(); ++number) {
    set_lr(settings[number].first, number);
    set_weight_decay(settings[number].second, number);
  }
  for (size_t index = 0; index < loaded.size(); ++index) state_->slots[index].state = std::move(loaded[index]);
}

}  // namespace tessera::optim
