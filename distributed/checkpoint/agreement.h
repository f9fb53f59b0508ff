#pragma once

#include <functional>

#include "distributed/process_group.h"

namespace tessera::detail {

/// Runs `work` on each rank. If it throws on any, all throw the first such rank's error, of the same kind.
void all_or_none(const dist::ProcessGroup& group, const std::function<void()>& work);

/// Runs `work` on the first rank only, and gives every rank its result or its error.
std::string from_first_rank(const dist::ProcessGroup& group, const std::function<std::string()>& work);

}  // namespace tessera::detail
