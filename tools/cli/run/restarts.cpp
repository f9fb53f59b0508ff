#include "tools/cli/run/restarts.h"

#include "core/errors/fail.h"
#include "distributed/launch/held_folders.h"
#include "distributed/launch/job_record.h"
#include "distributed/launch/launcher.h"
#include "distributed/launch/supervisor.h"
#include "tools/cli/commands/setup.h"
#include "tools/cli/options/config_file.h"

namespace tessera::cli {
namespace {

constexpr const char* config_note = "--config";
constexpr const char* out_note = "--out";
constexpr const char* weights_note = "weights";

}  // namespace

void train_with_restarts(const Settings& settings, const std::string& config_text, const std::function<void()>& train) {
  const auto max_restarts = static_cast<int>(settings.max_restarts.value_or(0));
  const std::optional<detail::Launcher> launcher = detail::detect_launcher(detail::current_environment);
  if (launcher && launcher->rank == 0 && max_restarts > 0) {
    warn(
        detail::text("--max-restarts has no effect under {}, which starts the ranks; to restart the job, run it again "
                     "with --resume, in a loop or with torchrun's own --max-restarts",
                     detail::name_of(launcher->kind)));
  }
  detail::run_with_restarts({.max_restarts = launcher ? 0 : max_restarts,
                             .timeout_seconds = settings.layout.run.timeout_seconds,
                             .notes = {{config_note, config_text}}},
                            train);
}

std::string config_text_of_job(const std::string& path) {
  const std::optional<std::string> first = detail::job_note(config_note);
  return first ? *first : read_config_text(path);
}

void keep_folder_for_restarts(const std::string& folder) { detail::add_job_note(out_note, folder); }

void claim_weights_for_job() {
  if (!are_weights_claimed()) detail::add_job_note(weights_note, "");
}

bool are_weights_claimed() { return detail::job_note(weights_note).has_value(); }

Values flags_after_restart(const Settings& settings) {
  Values flags;
  const std::string out = detail::job_note(out_note).value_or(settings.out);
  if (out != settings.out) flags["out"] = {{out}, "--out"};
  if (!out.empty() && detail::inherits_folder(out)) flags["resume"] = {{"true"}, "--resume"};
  return flags;
}

}  // namespace tessera::cli
