#include "nn/state_match.h"

#include <map>

#include "autograd/shard.h"
#include "core/fail.h"

namespace tessera::detail {
namespace {

std::string section(std::string_view title, const std::vector<std::string>& items) {
  std::string listed;
  for (const std::string& item : items) listed += (listed.empty() ? "" : ", ") + item;
  return items.empty() ? "" : text("\n  {}: {}", title, listed);
}

}  // namespace

std::vector<NamedSlot> saved_slots(const nn::ModuleBase& module) {
  std::vector<NamedSlot> slots = slots_of(module);
  std::erase_if(slots, [](const NamedSlot& found) { return found.slot->role == ModuleState::Role::transient_buffer; });
  return slots;
}

StateMatch match_state(std::string_view where, const nn::ModuleBase& module, const std::set<std::string>& offered,
                       bool strict, const std::function<OfferedTensor(const std::string&)>& describe) {
  const std::vector<NamedSlot> slots = saved_slots(module);
  std::set<std::string> unexpected = offered;
  std::map<const TensorImpl*, std::string> sources;
  std::vector<std::string> mismatched;
  for (const NamedSlot& found : slots) {
    if (unexpected.erase(found.name) == 0) continue;
    const TensorImpl& own = impl_of(found.slot->tensor);
    const OfferedTensor source = describe(found.name);
    if (source.shape != global_shape(own)) {
      mismatched.push_back(
          text("{} is {} in the state and {} in the model", found.name, source.shape, global_shape(own)));
    } else if (source.is_meta && !own.value.device().is_meta()) {
      mismatched.push_back(found.name + " is a meta tensor, with no data");
    }
    sources[&own] = found.name;
  }

  StateMatch match;
  for (const NamedSlot& found : slots) {
    const auto source = sources.find(&impl_of(found.slot->tensor));
    if (source == sources.end()) {
      match.result.missing_keys.push_back(found.name);
    } else if (source->second == found.name) {
      match.targets.emplace_back(found.name, found.slot->tensor);
    }
  }
  match.result.unexpected_keys.assign(unexpected.begin(), unexpected.end());
  std::string problems = section("mismatched", mismatched);
  if (strict) {
    problems += section("missing", match.result.missing_keys) + section("unexpected", match.result.unexpected_keys);
  }
  if (!problems.empty()) fail<InputError>("{}: the state does not fit this {}{}", where, class_name(module), problems);
  return match;
}

}  // namespace tessera::detail
