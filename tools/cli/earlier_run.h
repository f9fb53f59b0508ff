#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tools/cli/settings.h"

namespace tessera::cli {

std::filesystem::path config_path(const std::filesystem::path& run);
std::filesystem::path checkpoints_path(const std::filesystem::path& run);

/// The settings as a run's config.toml, with absolute paths so that it works from any folder.
std::string repeatable_config(const Settings& settings);

/// What `--out` already holds.
struct EarlierRun {
  std::optional<int64_t> checkpoint_step;  ///< Of the newest.
  Metadata metadata;                       ///< Of the same.
  std::optional<int64_t> finished_steps;
  /// Each setting that differs and may change the results, as "--steps 10 (was 5)".
  std::vector<std::string> changes;
};

/// Changes nothing. Throws InputError if the folder holds a run, unless `--resume` can carry it on with these settings.
EarlierRun find_earlier_run(const Settings& settings);

}  // namespace tessera::cli
