#pragma once

#include <filesystem>
#include <string>

#include "tools/cli/options/option.h"

namespace tessera::cli {

/// Throws InputError if the file cannot be read, or is not short text.
std::string read_config_text(const std::filesystem::path& path);
/// Throws InputError, naming the line, for anything but a TOML file whose keys are options.
Values read_config(const std::filesystem::path& path, const Options& options);
/// The same for text that came from `path`.
Values parse_config(const std::string& contents, const std::filesystem::path& path, const Options& options);

/// A file that gives these settings again, but for where the run goes.
std::string config_text(const Options& options, const Settings& settings);

}  // namespace tessera::cli
