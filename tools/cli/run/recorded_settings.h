#pragma once

#include <string>

#include "autograd/serialize.h"
#include "tools/cli/options/option.h"

// The settings that are recorded in a weights file.
namespace tessera::cli {

/// The safetensors file or index of shards that `--init` or `--weights` stands for. It need not exist.
std::string weights_file(const std::string& path);

/// What a weights file records, so that `eval` scores it as `train` did.
Metadata weights_metadata(Settings settings);

/// What `--init` records about its network and its inputs. Empty if `--model` names another network.
Values inherited_values(const Settings& settings);

/// Fills in the fields of `options`, which belong to `settings`. Flags override what `--weights` records, and that
/// overrides the model's defaults.
void resolve_saved_settings(const char* command, const Options& options, const Values& flags, Settings& settings);

}  // namespace tessera::cli
