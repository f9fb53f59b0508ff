#include "tools/cli/run/earlier_run.h"

#include <algorithm>
#include <fstream>

#include "core/errors/fail.h"
#include "distributed/checkpoint/reader.h"
#include "distributed/launch/held_folders.h"
#include "tools/cli/commands/layout.h"
#include "tools/cli/options/config_file.h"
#include "tools/cli/options/words.h"
#include "tools/cli/workload.h"
#include "tools/trainer/run_directory.h"

namespace tessera::cli {
namespace {

namespace fs = std::filesystem;
using detail::text;

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

std::optional<int64_t> finished_steps(const fs::path& run) {
  std::ifstream summary(summary_path(run));
  if (!is_there(model_path(run))) return std::nullopt;
  for (std::string word; summary >> word;) {
    if (int64_t steps = 0; word == "\"steps\":" && summary >> steps) return steps;
  }
  return std::nullopt;
}

constexpr const char* entry_name = "settings";
constexpr const char* config_key = "config.toml";

/// The option's value if it is a folder that the run reads, and otherwise null.
std::string* input_folder(const Option& option) {
  if (!option.value_name.ends_with("DIR") || option.name == "out") return nullptr;
  std::string* value = std::get<std::string*>(option.field);
  const bool is_folder = option.name == "model" ? is_folder_model(*value) : !value->empty();
  return is_folder ? value : nullptr;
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

/// The settings in the run's newest checkpoint that has them intact.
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

}  // namespace

fs::path config_path(const fs::path& run) { return run / "config.toml"; }
fs::path checkpoints_path(const fs::path& run) { return run / "checkpoints"; }
fs::path adapter_path(const fs::path& run) { return run / "adapter_model.safetensors"; }
fs::path average_path(const fs::path& run) { return run / "average.safetensors"; }
fs::path summary_path(const fs::path& run) { return run / "summary.json"; }

fs::path model_path(const fs::path& run) {
  fs::path usual = run / "model.safetensors";
  for (const fs::path& file : {usual, run / "model.safetensors.index.json", adapter_path(run)}) {
    if (is_there(file)) return file;
  }
  return usual;
}

std::string absolute_path(const fs::path& path) {
  // ".." after a link leads somewhere else than the text says.
  const bool climbs = std::find(path.begin(), path.end(), "..") != path.end();
  std::error_code error;
  const fs::path resolved = climbs ? fs::weakly_canonical(fs::absolute(path), error) : fs::path();
  const fs::path normal = climbs && !error ? resolved : fs::absolute(path).lexically_normal();
  return (normal.has_filename() ? normal : normal.parent_path()).string();
}

fs::path folder_of(const std::string& path) {
  if (std::error_code ignored; fs::is_directory(path, ignored)) return path;
  return fs::path(path).has_parent_path() ? fs::path(path).parent_path() : ".";
}

std::string short_name(const std::string& model) {
  return is_folder_model(model) ? fs::path(absolute_path(model)).filename().string() : model;
}

Settings with_absolute_paths(Settings settings) {
  for (std::string& path : settings.data) {
    if (!is_named_dataset(path)) path = fs::absolute(path).lexically_normal().string();
  }
  if (!settings.init.empty()) settings.init = fs::absolute(settings.init).string();
  for (const Option& option : options_of(in_train, settings)) {
    if (std::string* folder = input_folder(option)) *folder = absolute_path(*folder);
  }
  return settings;
}

void check_out_is_apart(const Options& options, const Settings& settings) {
  if (settings.out.empty()) return;
  for (const Option& option : options) {
    const std::string* folder = input_folder(option);
    if (std::error_code ignored; folder == nullptr || !fs::equivalent(absolute_path(settings.out), *folder, ignored))
      continue;
    detail::fail<InputError>("--out: {} is the folder of --{}, whose files the run would replace; choose another",
                             settings.out, option.name);
  }
}

EarlierRun find_earlier_run(const Settings& settings) {
  if (settings.out.empty()) return {};
  if (std::error_code ignored; !settings.resume || !fs::is_directory(settings.out, ignored)) {
    train::RunDirectory::check_unused(settings.out);
    return {};
  }
  EarlierRun run{.finished_steps = finished_steps(settings.out)};
  const std::vector<dist::CheckpointInfo> saved = dist::list_checkpoints(checkpoints_path(settings.out));
  if (!saved.empty()) {
    run.checkpoint_step = saved.back().step;
    run.metadata = saved.back().metadata;
    run.settings = checkpointed_values(settings.out);
    run.has_checkpointed_settings = run.settings.has_value();
  }
  // A run that has saved nothing can start again with any settings.
  if (!run.settings && (run.checkpoint_step || run.finished_steps) && is_there(config_path(settings.out))) {
    Settings unused;
    run.settings = read_config(config_path(settings.out), options_of(in_train, unused));
  }
  return run;
}

void check_weights_are_safe(const Settings& settings, const EarlierRun& earlier) {
  // In a folder that this job had before a restart, such weights are those of an attempt that died as it ended.
  if (settings.out.empty() || earlier.checkpoint_step || detail::inherits_folder(settings.out)) return;
  const fs::path weights = is_there(model_path(settings.out)) || !settings.trainer.average_decay
                               ? model_path(settings.out)
                               : average_path(settings.out);
  if (!is_there(weights)) return;
  detail::fail<InputError>(
      "{}: {} has weights but no checkpoint to continue from, and a new run would replace them; to continue training "
      "from them, give --init {} and another --out",
      settings.resume ? "--resume" : "--out", settings.out, weights);
}

std::string repeatable_config(const Settings& settings) {
  Settings absolute = with_absolute_paths(settings);
  return config_text(options_of(in_train, absolute), absolute);
}

SettingsEntry::SettingsEntry(dist::Checkpointer& checkpointer, Settings settings) {
  // No option holds the number of ranks that a launcher started, so it is recorded through --dp.
  settings.layout.sizes[detail::Axis::data] = mesh_shape(settings).data;
  strings_[config_key] = repeatable_config(settings);
  checkpointer.add(entry_name, strings_);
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
    if (option.on_resume == Change::free) continue;
    // A model's folder may move. The workload checks that it is the same model.
    const bool has_moved = option.name == "model" && is_folder_model(now.model) && is_folder_model(before.model);
    (option.on_resume == Change::named || has_moved ? named : refused)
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
