#pragma once

#include <memory>

#include "distributed/parallel.h"
#include "nn/module.h"
#include "tools/cli/option.h"

namespace tessera::cli {

/// The model on its device and in its precision. Its weights take no memory until they are used.
std::unique_ptr<nn::Module> build_model(const Settings& settings, Device device);

/// Each rank reads only its own part of the file.
void load_weights(const dist::Parallel& parallel, const Settings& settings, const std::string& file);

/// What a weights file records so that `eval` scores it as `train` did.
Metadata weights_metadata(Settings settings);
/// Those settings, or none for a file from elsewhere.
Values recorded_values(const std::string& file);

}  // namespace tessera::cli
