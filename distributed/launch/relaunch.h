#pragma once

#include <functional>

#include "distributed/health/monitor.h"

namespace tessera::detail {

using ProcessRank = std::function<void(const std::shared_ptr<Link>&, const Monitor::DescribeEnd&)>;

/// Runs `rank` here as rank 0, and in `size - 1` new copies of this program. A copy starts at `main`, skips the calls
/// of this function before the one that it was started for, and exits at the end of that one. None outlives the call
/// or this process. The processes are joined by socket pairs, so there is no port.
void run_in_copies(int size, const ProcessRank& rank);

/// Whether this process is such a copy.
bool is_copy();

}  // namespace tessera::detail
