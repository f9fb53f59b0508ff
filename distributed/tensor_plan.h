#pragma once

#include <vector>

namespace tessera::dist {

struct Rule {};

/// Which layers tensor parallelism splits, and how.
using Plan = std::vector<Rule>;

}  // namespace tessera::dist
