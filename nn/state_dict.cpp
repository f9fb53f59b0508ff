#include <map>
#include <set>

#include "autograd/leaf.h"
#include "autograd/shard.h"
#include "core/array_ops.h"
#include "core/fail.h"
#include "nn/module_state.h"

namespace tessera::nn {

using namespace detail;

namespace {

std::vector<NamedSlot> saved_slots(const ModuleBase& module) {
  std::vector<NamedSlot> slots = slots_of(module);
  std::erase_if(slots, [](const NamedSlot& found) { return found.slot->role == ModuleState::Role::transient_buffer; });
  return slots;
}

std::string section(std::string_view title, const std::vector<std::string>& items) {
  std::string listed;
  for (const std::string& item : items) listed += (listed.empty() ? "" : ", ") + item;
  return items.empty() ? "" : text("\n  {}: {}", title, listed);
}

}  // namespace

StateDict ModuleBase::state_dict(const StateDictOptions& options) const {
  if (options.dtype && !is_floating_point(*options.dtype))
    fail("state_dict: the dtype is {}; it must be floating", *options.dtype);
  for_each_owner(parameters(), &ShardOwner::absorb_edits);
  StateDict state;
  for (const NamedSlot& found : saved_slots(*this)) {
    TensorImpl& impl = impl_of(found.slot->tensor);
    const Shard* shard = shard_of(impl);
    const Array value = shard != nullptr ? gather_to_host(shard->placement, shard->weight) : full_precision_value(impl);
    state[found.name] = wrap(options.dtype && is_floating_point(value.dtype()) ? cast(value, *options.dtype) : value);
  }
  return state;
}

LoadResult ModuleBase::load_state_dict(const StateDict& state, bool strict) {
  const std::vector<NamedSlot> slots = saved_slots(*this);
  std::set<std::string> names;
  std::map<TensorImpl*, Array> sources;
  std::vector<std::string> mismatched;
  for (const NamedSlot& found : slots) {
    names.insert(found.name);
    const auto given = state.find(found.name);
    if (given == state.end()) continue;
    const Tensor& own = found.slot->tensor;
    const Array& source = array_of(given->second, "load_state_dict: '" + found.name + "'");
    if (source.shape() != global_shape(impl_of(own))) {
      mismatched.push_back(
          text("{} is {} in the state and {} in the model", found.name, source.shape(), global_shape(impl_of(own))));
    } else if (source.device().is_meta() && !own.device().is_meta()) {
      mismatched.push_back(found.name + " is a meta tensor, with no data");
    }
    sources[&impl_of(own)] = source;
  }

  LoadResult result;
  for (const NamedSlot& found : slots) {
    if (!sources.contains(&impl_of(found.slot->tensor))) result.missing_keys.push_back(found.name);
  }
  for (const auto& entry : state) {
    if (!names.contains(entry.first)) result.unexpected_keys.push_back(entry.first);
  }
  std::string problems = section("mismatched", mismatched);
  if (strict) problems += section("missing", result.missing_keys) + section("unexpected", result.unexpected_keys);
  if (!problems.empty())
    fail<InputError>("load_state_dict: the state does not fit this {}{}", class_name(*this), problems);

  for_each_owner(parameters(), &ShardOwner::absorb_edits);
  for (const auto& [impl, source] : sources) load_value(*impl, source);
  for_each_owner(parameters(), &ShardOwner::reload_weights);
  return result;
}

}  // namespace tessera::nn
