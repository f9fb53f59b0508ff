#pragma once

#include <filesystem>

#include "tools/cli/options/option.h"

namespace tessera::cli {

/// The settings that no shape shows, from the config.json and preprocessor_config.json that transformers and timm save
/// beside `weights_file`. Those in `given` are left out. Throws InputError for an activation that the ViT lacks.
Values published_values(const std::filesystem::path& weights_file, const Values& given);

}  // namespace tessera::cli
