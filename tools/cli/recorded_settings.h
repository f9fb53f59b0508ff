#pragma once

#include "autograd/serialize.h"
#include "tools/cli/option.h"

// The settings that travel with saved weights.
namespace tessera::cli {

/// What a weights file records so that `eval` scores it as `train` did.
Metadata weights_metadata(Settings settings);
bool has_same_classes(const Metadata& recorded, const Settings& settings);
/// What `--init` records of its network and of the images that it takes, unless `--model` names another.
Values inherited_values(const Settings& settings);
/// Fills in the fields of `options`, which belong to `settings`: from the model's defaults, then what `--weights`
/// records, the classes included, and then the flags.
void resolve_saved_settings(const char* command, const Options& options, const Values& flags, Settings& settings);

}  // namespace tessera::cli
