#pragma once

#include <optional>
#include <string>

#include "module_base.h"

namespace tessera::nn::utils {

/// Splits the module's own parameter `name` into a magnitude NAME_g and a direction NAME_v, and recombines them in each
/// call of the module. Between calls, the module's member for that parameter is the direction. Each slice along `dim`
/// has a magnitude of its own, and with no `dim` there is only one.
///
/// Call this before `dist::parallelize` and before you create the optimizer. It fills the parameter immediately.
/// Threads must not call such a module at the same time.
void weight_norm(ModuleBase& module, const std::string& name = "weight", std::optional<int64_t> dim = 0);

/// Joins the two into a plain parameter again, with the value that they give now.
void remove_weight_norm(ModuleBase& module, const std::string& name = "weight");

}  // namespace tessera::nn::utils
