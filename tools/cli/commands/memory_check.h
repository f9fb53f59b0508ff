#pragma once

#include "tools/cli/options/settings.h"

namespace tessera::cli {

/// Refuses training on the CPU that is certain to need more memory than this machine has. Linux would grant the memory
/// and kill the process as it fills, whereas a GPU refuses by itself. The settings have their device and batch size.
void require_memory_to_train(const Settings& settings);

}  // namespace tessera::cli
