#include "tools/cli/run/earlier_run.h"

#include <fstream>

#include "core/errors/fail.h"
#include "tools/cli/options/config_file.h"
#include "tools/cli/run/saved_settings.h"
#include "tools/trainer/run_directory.h"

namespace tessera::cli {
namespace {

namespace fs = std::filesystem;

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

}  // namespace

fs::path config_path(const fs::path& run) { return run / "config.toml"; }
fs::path checkpoints_path(const fs::path& run) { return run / "checkpoints"; }
fs::path model_path(const fs::path& run) { return run / "model.safetensors"; }
fs::path average_path(const fs::path& run) { return run / "average.safetensors"; }
fs::path summary_path(const fs::path& run) { return run / "summary.json"; }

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
  if (settings.out.empty() || earlier.checkpoint_step) return;
  const fs::path weights = is_there(model_path(settings.out)) || !settings.trainer.average_decay
                               ? model_path(settings.out)
                               : average_path(settings.out);
  if (!is_there(weights)) return;
  detail::fail<InputError>(
      "{}: {} has weights but no checkpoint to carry on from, and a new run would replace them; to train on from them, "
      "give --init {} and another --out",
      settings.resume ? "--resume" : "--out", settings.out, weights);
}

}  // namespace tessera::cli
