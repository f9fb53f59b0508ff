#pragma once

#include <functional>
#include <string>

#include "tools/cli/options/option.h"

// `--max-restarts`. Each attempt runs the same command, and these functions make it continue the same run.
namespace tessera::cli {

/// Calls `train`, under a supervisor if the settings ask for one. `config_text` is that of `--config`.
void train_with_restarts(const Settings& settings, const std::string& config_text, const std::function<void()>& train);

/// The text of `--config` as the job first read it. The file may have been edited since, or be a pipe.
std::string config_text_of_job(const std::string& path);

/// Makes later attempts use the folder that this one has chosen, where there is no `--out`.
void keep_folder_for_restarts(const std::string& folder);

/// Tells later attempts that any weights in the run's folder are this job's own, which they may replace.
void claim_weights_for_job();
bool are_weights_claimed();

/// The `--out` and `--resume` that a restarted attempt needs. It resumes only a folder that the job has been let into.
Values flags_after_restart(const Settings& settings);

}  // namespace tessera::cli
