#pragma once

#include "nn/module.h"
#include "tools/cli/options/settings.h"

namespace tessera::cli {

/// Refuses training on the CPU that is certain to need more memory than this machine has. Linux would grant the memory
/// and kill the process as it fills, whereas a GPU refuses by itself. `model` is on the meta device, and the settings'
/// device and batch size are set.
void require_memory_to_train(nn::Module& model, const Settings& settings);

}  // namespace tessera::cli
