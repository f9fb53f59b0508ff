#pragma once

#include <memory>

#include "nn/module.h"
#include "tools/cli/option.h"

namespace tessera::cli {

/// The model on its device and in its precision, with the weights in `file` unless that is empty.
std::unique_ptr<nn::Module> build_model(const Settings& settings, Device device, const std::string& file);

/// What a weights file records so that `eval` scores it as `train` did.
Metadata weights_metadata(Settings settings);
/// Those settings, or none for a file from elsewhere.
Values recorded_values(const std::string& file);

}  // namespace tessera::cli
