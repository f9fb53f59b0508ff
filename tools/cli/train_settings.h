#pragma once

#include "tools/cli/option.h"

namespace tessera::cli {

/// Fills in the fields of `options`, which belong to `settings`: from the recipe, then `--init`, then the configuration
/// file, then the flags. Returns what the user gave.
Values resolve_train_settings(const Options& options, const Values& flags, Settings& settings);

}  // namespace tessera::cli
