#pragma once

#include <vector>

#include "distributed/world.h"

namespace tessera::detail {

/// `dist::run` with a thread for each of `devices`. A single rank runs on the calling thread.
void run_on_threads(const std::vector<Device>& devices, const std::function<void(dist::World&)>& function,
                    const dist::RunOptions& options);

}  // namespace tessera::detail
