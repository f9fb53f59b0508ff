#include "distributed/sharding/units.h"

#include <algorithm>
#include <unordered_set>

#include "core/errors/fail.h"
#include "distributed/parallel/name_pattern.h"
#include "nn/containers.h"
#include "nn/module_state.h"

namespace tessera::detail {
namespace {

using ModuleSet = std::unordered_set<const nn::ModuleBase*>;
using Chain = std::vector<nn::ModuleBase*>;

/// A Sequential, a ModuleList, or a user's module that numbers its children as they do.
bool is_list(const nn::ModuleBase& module) {
  const auto& children = ModuleAccess::state(module).children;
  return dynamic_cast<const nn::Sequential*>(&module) != nullptr || (!children.empty() && children[0].first == "0");
}

bool holds_list(const nn::ModuleBase& module) {
  const nn::NamedModules below = module.named_modules();
  return std::any_of(below.begin(), below.end(), [](const auto& entry) { return is_list(*entry.second); });
}

void add_default_units(const nn::ModuleBase& parent, ModuleSet& units) {
  for (const auto& [name, child] : parent.named_children()) {
    if (!is_list(parent) && holds_list(*child)) {
      add_default_units(*child, units);
    } else {
      units.insert(child);
    }
  }
}

ModuleSet named_units(const nn::ModuleBase& model, const std::vector<std::string>& patterns) {
  ModuleSet units;
  const nn::NamedModules modules = model.named_modules();
  for (const std::string& pattern : patterns) {
    bool found = false;
    for (const auto& [path, module] : modules) {
      if (path.empty() || !matches_pattern(pattern, path)) continue;
      units.insert(module);
      found = true;
    }
    if (!found)
      fail<InputError>("parallelize: the unit '{}' matches no module; print the model to see the names", pattern);
  }
  return units;
}

/// Keeps, for each parameter, the part of its chain of enclosing units that all its names share.
void intersect_chains(nn::ModuleBase& module, const ModuleSet& units, Chain around,
                      std::unordered_map<const TensorImpl*, Chain>& chains) {
  if (units.contains(&module)) around.push_back(&module);
  for (const Tensor& parameter : module.parameters(false)) {
    Chain& shared = chains.try_emplace(&impl_of(parameter), around).first->second;
    std::erase_if(shared, [&](const auto* unit) { return std::count(around.begin(), around.end(), unit) == 0; });
  }
  for (const auto& child : module.named_children()) intersect_chains(*child.second, units, around, chains);
}

}  // namespace

std::unordered_map<const TensorImpl*, nn::ModuleBase*> unit_modules(const nn::ModuleBase& model,
                                                                    const std::vector<std::string>& patterns) {
  ModuleSet units = named_units(model, patterns);
  if (patterns.empty()) add_default_units(model, units);
  std::unordered_map<const TensorImpl*, Chain> chains;
  intersect_chains(model.get_submodule(""), units, {}, chains);

  std::unordered_map<const TensorImpl*, nn::ModuleBase*> innermost;
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): it fills another unordered map.
  for (const auto& [parameter, chain] : chains) innermost[parameter] = chain.empty() ? nullptr : chain.back();
  return innermost;
}

}  // namespace tessera::detail
