#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "autograd/engine/tensor_impl.h"
#include "nn/module_base.h"

namespace tessera::detail {

/// For each parameter, the innermost unit that encloses it under all of its names, or null. `patterns` names the units;
/// see ParallelOptions::units.
std::unordered_map<const TensorImpl*, nn::ModuleBase*> unit_modules(const nn::ModuleBase& model,
                                                                    const std::vector<std::string>& patterns);

}  // namespace tessera::detail
