#pragma once

#include <set>
#include <string>

#include "distributed/process_group.h"
#include "nn/module_base.h"

namespace tessera::detail {

/// The names of the tensors that hold a NaN or an infinity on any rank. A collective, which makes the host wait.
std::set<std::string> non_finite_names(const nn::NamedTensors& tensors, const dist::ProcessGroup& ranks);

}  // namespace tessera::detail
