#include "tools/cli/run/saved_settings.h"

#include <algorithm>
#include <array>

#include "core/errors/fail.h"
#include "distributed/checkpoint/reader.h"
#include "tools/cli/commands/layout.h"
#include "tools/cli/options/config_file.h"
#include "tools/cli/options/words.h"
#include "tools/cli/run/earlier_run.h"
#include "tools/cli/vision/image_sets.h"

namespace tessera::cli {
namespace {

namespace fs = std::filesystem;
using detail::text;

constexpr const char* entry_name = "settings";
constexpr const char* config_key = "config.toml";

/// Options, and whole sections of them.
constexpr std::array free_settings = {
    "Ranks",        "Checkpoints",    "Evaluation", "micro-batch-size", "config",   "out",           "init",
    "device",       "mode",           "recompute",  "threads",          "recipe",   "deterministic", "detect-anomaly",
    "nan-patience", "save-precision", "workers",    "cache-gb",         "autotune", "profile"};
constexpr std::array named_settings = {"steps", "epochs", "data", "sync-batch-norm"};

bool is_among(const auto& names, const std::string& name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

Settings with_absolute_paths(Settings settings) {
  if (!is_named_dataset(settings.data)) settings.data = fs::absolute(settings.data).lexically_normal().string();
  if (!settings.init.empty()) settings.init = fs::absolute(settings.init).string();
  return settings;
}

std::optional<std::string> config_in(const fs::path& checkpoint) {
  try {
    detail::CheckpointReader reader(checkpoint);
    const std::string prefix = text("{}/", entry_name);
    if (!reader.keys_under(prefix).contains(config_key)) return {};
    const detail::Array bytes = reader.read_whole(prefix + config_key);
    return std::string(bytes.data<char>(), bytes.nbytes());
  } catch (const InputError&) {
    return {};  // Loading it will say what is wrong.
  }
}

}  // namespace

std::string repeatable_config(const Settings& settings) {
  Settings absolute = with_absolute_paths(settings);
  return config_text(options_of(in_train, absolute), absolute);
}

SettingsEntry::SettingsEntry(dist::Checkpointer& checkpointer, Settings settings) {
  // A launcher's number of ranks is in no option.
  settings.layout.sizes[detail::Axis::data] = mesh_shape(settings).data;
  strings_[config_key] = repeatable_config(settings);
  checkpointer.add(entry_name, strings_);
}

std::optional<Values> checkpointed_values(const fs::path& run) {
  std::vector<dist::CheckpointInfo> saved = dist::list_checkpoints(checkpoints_path(run));
  std::reverse(saved.begin(), saved.end());
  for (const dist::CheckpointInfo& checkpoint : saved) {
    const std::optional<std::string> config = config_in(checkpoint.path);
    if (!config) continue;
    Settings unused;
    return parse_config(*config, checkpoint.path, options_of(in_train, unused));
  }
  return {};
}

Change change_of(const Option& option) {
  if (is_among(named_settings, option.name)) return Change::named;
  return is_among(free_settings, option.name) || is_among(free_settings, option.section) ? Change::free
                                                                                         : Change::refused;
}

std::vector<std::string> changed_settings(const Settings& settings, const Values& saved) {
  Settings now = with_absolute_paths(settings);
  Settings before;
  const Options new_options = options_of(in_train, now);
  const Options old_options = options_of(in_train, before);
  assign(old_options, saved);

  std::vector<std::string> named;
  std::vector<std::string> refused;
  for (size_t i = 0; i < new_options.size(); ++i) {
    const Option& option = new_options[i];
    const std::string value = toml_value(option).value_or("unset");
    const std::string old_value = toml_value(old_options[i]).value_or("unset");
    if (value == old_value || !option.applies(now) || !option.applies(before)) continue;
    if (change_of(option) == Change::free) continue;
    (change_of(option) == Change::named ? named : refused)
        .push_back(text("--{} {} (was {})", option.name, value, old_value));
  }
  if (!refused.empty()) refuse_changes(settings, refused);
  return named;
}

void refuse_changes(const Settings& settings, const std::vector<std::string>& changes) {
  detail::fail<InputError>(
      "--resume: the run in {} has other settings: {}; keep the old ones, in the flags and in {}, or start a new run "
      "from its weights with --init",
      settings.out, join(changes, ", "), config_path(settings.out));
}

}  // namespace tessera::cli
