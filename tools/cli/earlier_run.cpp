#include "tools/cli/earlier_run.h"

#include <algorithm>
#include <array>
#include <fstream>

#include "core/fail.h"
#include "tools/cli/config_file.h"
#include "tools/cli/image_sets.h"
#include "tools/cli/words.h"
#include "tools/trainer/run_directory.h"

namespace tessera::cli {
namespace {

namespace fs = std::filesystem;
using detail::fail;
using detail::text;

/// A resumed run takes the same steps, up to rounding, whatever these options and sections say.
constexpr std::array free_settings = {
    "Ranks",        "Checkpoints",    "Evaluation", "micro-batch-size", "config",   "out",           "init",
    "device",       "mode",           "recompute",  "threads",          "recipe",   "deterministic", "detect-anomaly",
    "nan-patience", "save-precision", "workers",    "cache-gb",         "autotune", "profile"};
/// These change the run in ways that people intend. Any other change is refused.
constexpr std::array named_settings = {"steps", "epochs", "data", "sync-batch-norm"};

bool is_among(const auto& names, const std::string& name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

Settings with_absolute_paths(Settings settings) {
  if (!is_named_dataset(settings.data)) settings.data = fs::absolute(settings.data).lexically_normal().string();
  if (!settings.init.empty()) settings.init = fs::absolute(settings.init).string();
  return settings;
}

std::vector<std::string> changed_settings(const Settings& given) {
  Settings now = with_absolute_paths(given);
  Settings before;
  const Options new_options = options_of(in_train, now);
  const Options old_options = options_of(in_train, before);
  assign(old_options, read_config(config_path(now.out), old_options));

  std::vector<std::string> named;
  std::vector<std::string> refused;
  for (size_t i = 0; i < new_options.size(); ++i) {
    const Option& option = new_options[i];
    const std::string value = toml_value(option).value_or("unset");
    const std::string old_value = toml_value(old_options[i]).value_or("unset");
    if (value == old_value || !option.applies(now) || !option.applies(before)) continue;
    const std::string change = text("--{} {} (was {})", option.name, value, old_value);
    if (is_among(named_settings, option.name)) {
      named.push_back(change);
    } else if (!is_among(free_settings, option.name) && !is_among(free_settings, option.section)) {
      refused.push_back(change);
    }
  }
  if (refused.empty()) return named;
  fail<InputError>(
      "--resume: the run in {} has other settings: {}; give the same ones, as `tessera train --out {} --resume` does, "
      "or start a new run from its weights with --init",
      now.out, join(refused, ", "), now.out);
}

std::optional<int64_t> finished_steps(const fs::path& run) {
  std::ifstream summary(run / "summary.json");
  if (std::error_code ignored; !fs::exists(run / "model.safetensors", ignored)) return std::nullopt;
  for (std::string word; summary >> word;) {
    if (int64_t steps = 0; word == "\"steps\":" && summary >> steps) return steps;
  }
  return std::nullopt;
}

}  // namespace

fs::path config_path(const fs::path& run) { return run / "config.toml"; }
fs::path checkpoints_path(const fs::path& run) { return run / "checkpoints"; }

std::string repeatable_config(const Settings& settings) {
  Settings absolute = with_absolute_paths(settings);
  return config_text(options_of(in_train, absolute), absolute);
}

EarlierRun find_earlier_run(const Settings& settings) {
  std::error_code ignored;
  if (!settings.resume || !fs::is_directory(settings.out, ignored)) {
    train::RunDirectory::check_unused(settings.out);
    return {};
  }
  EarlierRun run{.finished_steps = finished_steps(settings.out)};
  const std::vector<dist::CheckpointInfo> saved = dist::list_checkpoints(checkpoints_path(settings.out));
  if (!saved.empty()) {
    run.checkpoint_step = saved.back().step;
    run.metadata = saved.back().metadata;
  }
  // A run that has saved nothing can start again with any settings.
  if ((run.checkpoint_step || run.finished_steps) && fs::exists(config_path(settings.out), ignored)) {
    run.changes = changed_settings(settings);
  }
  return run;
}

}  // namespace tessera::cli
