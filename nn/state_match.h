#pragma once

#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "nn/module_state.h"

// Pairs a module's tensors with saved ones, whether those are in memory or in files.
namespace tessera::detail {

/// Parameters and persistent buffers, under every name that reaches them.
std::vector<NamedSlot> saved_slots(const nn::ModuleBase& module);

struct OfferedTensor {
  Shape shape;
  bool is_meta = false;
};

struct StateMatch {
  nn::NamedTensors targets;  ///< Each tensor to load, once, with the saved name to load it from.
  nn::LoadResult result;
};

/// Wrong shapes, and if `strict` missing or unexpected names, are listed in one InputError that starts with `where`.
StateMatch match_state(std::string_view where, const nn::ModuleBase& module, const std::set<std::string>& offered,
                       bool strict, const std::function<OfferedTensor(const std::string&)>& describe);

}  // namespace tessera::detail
