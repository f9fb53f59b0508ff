#pragma once

#include <optional>
#include <string>

#include "tools/cli/run/run_folder.h"
#include "tools/trainer/trainer.h"

namespace tessera::cli {

/// Why a run did not succeed, and where its progress is saved.
struct RunProblem {
  std::string message;
  bool is_bad_input = false;
  /// Whether a restart could get further: nobody stopped the run, it has not diverged, and its steps are saved.
  bool may_pass = false;
};

/// Ends a run so that its steps are on disk whatever went wrong: a checkpoint that cannot be written is made up for by
/// the weights' file, and the other way round. Its calls are collectives, and they throw only where ranks are out of
/// step.
class RunEnding final : private train::Callback {
 public:
  /// The arguments must outlive it.
  RunEnding(const Settings& settings, train::Trainer& trainer, const dist::Parallel& parallel, RunFolder& folder);

  /// Trains until the run finishes, is stopped or fails.
  void fit(data::DataLoader& train_loader, data::DataLoader& test_loader);
  /// Writes what is still missing.
  std::optional<RunProblem> save();
  const train::FitResult& result() const { return result_; }

 private:
  void on_begin(const train::RunPlan& plan) override { total_steps_ = plan.steps; }
  void on_update(int64_t step) override;

  std::optional<RunProblem> save_finished();
  RunProblem save_unfinished(RunProblem cause);
  /// Returns the error, if the weights could not be written.
  std::optional<std::string> save_weights(DType dtype);

  const Settings& settings_;
  train::Trainer& trainer_;
  const dist::Parallel& parallel_;
  RunFolder& folder_;
  int64_t total_steps_ = 0;
  train::FitResult result_;
  std::optional<RunProblem> failure_;
  std::string checkpoint_error_;  ///< The latest error that has not been reported.
};

}  // namespace tessera::cli
