#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tools/cli/options/option.h"

namespace tessera::cli {

std::filesystem::path config_path(const std::filesystem::path& run);
std::filesystem::path checkpoints_path(const std::filesystem::path& run);
std::filesystem::path model_path(const std::filesystem::path& run);
std::filesystem::path average_path(const std::filesystem::path& run);
std::filesystem::path summary_path(const std::filesystem::path& run);

/// What `--out` already holds.
struct EarlierRun {
  std::optional<int64_t> checkpoint_step;  ///< Of the newest.
  Metadata metadata;                       ///< Of the same.
  std::optional<int64_t> finished_steps;
  /// Its settings, if it has saved any work: from a checkpoint, or else from config.toml.
  std::optional<Values> settings;
  bool has_checkpointed_settings = false;
};

/// Changes nothing. Throws InputError if the folder holds a run and `--resume` is not given.
EarlierRun find_earlier_run(const Settings& settings);

/// Throws InputError if training would replace weights in the folder that no checkpoint can carry on.
void check_weights_are_safe(const Settings& settings, const EarlierRun& earlier);

}  // namespace tessera::cli
