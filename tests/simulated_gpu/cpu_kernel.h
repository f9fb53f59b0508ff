#pragma once

#include <functional>
#include <vector>

#include "core/dispatch/launch.h"

namespace tessera::test::simulated {

using OnHost = std::function<void(const std::vector<detail::Array>& arrays)>;

/// Queues one library call on the stream of `work`. In its turn, `compute` gets CPU arrays over the addresses that
/// `arrays` have now. Like the real calls it also overwrites a workspace.
void launch_on_cpu(const detail::Launch& work, const std::vector<detail::Array>& arrays, OnHost compute);

}  // namespace tessera::test::simulated
