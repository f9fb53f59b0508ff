#include "tools/cli/run/run_folder.h"

#include <algorithm>
#include <iostream>

#include "core/errors/fail.h"
#include "core/io/atomic_file.h"
#include "distributed/checkpoint/agreement.h"
#include "distributed/checkpoint/folder.h"
#include "tools/cli/commands/setup.h"
#include "tools/cli/run/earlier_run.h"
#include "tools/cli/run/restarts.h"
#include "tools/cli/workload.h"

namespace tessera::cli {
namespace {

namespace fs = std::filesystem;
using detail::fail;
using detail::text;

bool is_taken(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

std::set<fs::path> files_in(const fs::path& folder) {
  std::error_code ignored;
  const fs::directory_iterator entries(folder, ignored);
  return {begin(entries), end(entries)};
}

bool is_log(const fs::path& file) {
  const std::string name = file.filename().string();
  return name == "metrics.jsonl" || name == "throughput.jsonl" || name.starts_with("events.out.tfevents.");
}

bool is_shard(const fs::path& file) {
  const std::string name = file.filename().string();
  return name.starts_with("model-") && name.find("-of-") != std::string::npos && name.ends_with(".safetensors");
}

/// Creates PARENT/STEM-N for the first N that is free. Creation is atomic, so two processes never get the same.
fs::path create_numbered_folder(const fs::path& parent, const std::string& stem) {
  std::error_code error;
  fs::create_directories(parent, error);
  for (int number = 1;; ++number) {
    fs::path folder = parent / text("{}-{}", stem, number);
    if (fs::create_directory(folder, error)) return folder;
    if (!is_taken(folder)) fail<InputError>("train: cannot create the folder {}: {}", folder, error.message());
  }
}

}  // namespace

std::string claim_new_folder(const std::string& model, const dist::ProcessGroup& ranks) {
  return detail::from_first_rank(ranks, [&] {
    std::string folder = create_numbered_folder("runs", model).string();
    keep_folder_for_restarts(folder);
    return folder;
  });
}

RunFolder::RunFolder(const Settings& settings, const EarlierRun& earlier, const dist::ProcessGroup& ranks,
                     int64_t first_step, bool is_claimed)
    : settings_(settings),
      path_(settings.out),
      ranks_(ranks),
      config_(repeatable_config(settings)),
      is_new_(is_claimed || !is_taken(path_)),
      earlier_files_(files_in(path_)),
      run_(path_, {.group = ranks,
                   .resume_from = settings.resume ? std::optional(first_step) : std::nullopt,
                   .tokens_per_sample = workload_of(settings).tokens_per_sample(settings)}) {
  if (ranks_.rank() != 0) return;
  // Only now is the folder locked.
  if (settings.resume) {
    const EarlierRun now = find_earlier_run(settings);
    if (now.checkpoint_step != earlier.checkpoint_step || now.finished_steps != earlier.finished_steps) {
      fail<InputError>("train: another process has written to {} since this one started; start it again", path_);
    }
  }
  board_.emplace(path_);
  if (!is_taken(config_path(path_))) detail::write_file_atomically(config_path(path_), config_);
}

RunFolder::~RunFolder() {
  if (ranks_.rank() != 0 || has_result_) return;
  std::error_code ignored;
  try {
    for (const fs::path& file : files_in(path_)) {
      if (!earlier_files_.contains(file) && (is_log(file) || file == config_path(path_))) fs::remove(file, ignored);
    }
    if (is_new_) fs::remove(path_, ignored);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the run's own failure is the one to report
  }
}

void RunFolder::take_over() {
  has_result_ = true;
  if (ranks_.rank() != 0 || has_taken_over_) return;
  if (!are_weights_claimed()) set_weights_aside();
  claim_weights_for_job();
  has_taken_over_ = true;
  if (earlier_files_.contains(config_path(path_))) detail::write_file_atomically(config_path(path_), config_);
}

void RunFolder::set_weights_aside() const {
  if (!earlier_files_.contains(model_path(path_))) return;
  const fs::path folder = create_numbered_folder(path_, "earlier");
  std::error_code ignored;
  fs::copy_file(config_path(path_), config_path(folder), ignored);
  for (const std::string& name : workload_of(settings_).folders.side_files) {
    fs::copy_file(path_ / name, folder / name, ignored);
  }
  // The summary moves first, because its presence promises that the weights are there.
  std::vector<fs::path> files = {summary_path(path_), average_path(path_), model_path(path_)};
  std::ranges::copy_if(earlier_files_, std::back_inserter(files), is_shard);
  for (const fs::path& file : files) {
    if (!is_taken(file)) continue;
    std::error_code error;
    fs::rename(file, folder / file.filename(), error);
    if (error) fail("train: cannot move {} to {}: {}", file, folder, error.message());
  }
  detail::sync_directory(folder);
  detail::sync_directory(path_);
  std::cout << text("the weights that the run last ended with are kept in {}\n", folder) << std::flush;
}

void RunFolder::save_weights(const dist::Parallel& parallel, optim::WeightAverage* average, DType dtype,
                             const Metadata& metadata) {
  detail::all_or_none(ranks_, [&] { take_over(); });
  workload_of(settings_).save_weights(parallel, settings_, {dtype, metadata});
  if (average == nullptr) return;
  // A checkpoint may follow, so the weights are swapped back whether or not this succeeds.
  average->swap();
  try {
    dist::save_model(parallel.model(), average_path(path_), ranks_, {dtype, metadata});
  } catch (const dist::CommunicationError&) {
    throw;
  } catch (const Error&) {
    average->swap();
    throw;
  }
  average->swap();
}

void RunFolder::make_room(uintmax_t bytes) const {
  detail::from_first_rank(ranks_, [&] {
    const std::vector<dist::CheckpointInfo> saved = dist::list_checkpoints(checkpoints_path(path_));
    const auto best = std::ranges::max_element(saved, {}, &dist::CheckpointInfo::score);
    for (auto old = saved.begin(); saved.end() - old > 1; ++old) {
      if (std::error_code ignored; fs::space(path_, ignored).available >= bytes) break;
      if (old == best && best->score) continue;
      detail::discard(old->path);
      warn(text("{} is deleted, to make room for the weights", old->path));
    }
    return std::string();
  });
}

/// The event file only repeats the metrics, so losing it does not end the run.
void RunFolder::tell_board(const std::function<void(train::TensorBoard&)>& event) {
  try {
    if (board_) event(*board_);
  } catch (const Error& error) {
    board_.reset();
    warn(text("{}; the run continues without it", error.what()));
  }
}

void RunFolder::on_begin(const train::RunPlan& plan) {
  tell_board([&](train::TensorBoard& board) { board.on_begin(plan); });
}

void RunFolder::on_step(const train::StepReport& report) {
  take_over();
  run_.on_step(report);
  tell_board([&](train::TensorBoard& board) { board.on_step(report); });
}

void RunFolder::on_evaluation(const train::Evaluation& evaluation) {
  take_over();
  run_.on_evaluation(evaluation);
  tell_board([&](train::TensorBoard& board) { board.on_evaluation(evaluation); });
}

}  // namespace tessera::cli
