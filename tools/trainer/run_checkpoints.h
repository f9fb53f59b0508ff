#pragma once

#include <functional>
#include <optional>

#include "distributed/checkpoint.h"
#include "tools/trainer/callback.h"
#include "tools/trainer/options.h"
#include "tools/trainer/task.h"

namespace tessera::detail {

/// A Trainer's checkpoints: which steps get one, and which is the best. Its state is the same on every rank.
class RunCheckpoints {
 public:
  RunCheckpoints(const train::TrainerOptions& options, const train::Task& task, const dist::ProcessGroup& group);
  RunCheckpoints(const RunCheckpoints&) = delete;
  RunCheckpoints& operator=(const RunCheckpoints&) = delete;

  dist::Checkpointer& checkpointer() { return checkpointer_; }
  std::optional<dist::CheckpointInfo> load_latest();
  /// Whether this is a restarted job, and an earlier attempt of it saved the newest checkpoint. Each attempt must ask
  /// before its first save. A collective.
  bool is_left_by_earlier_attempt(const dist::ProcessGroup& group) const;
  /// `save` and `wait` then pass their failures to `report`, and do not throw them.
  void survive_failures(std::function<void(const Error&)> report) { report_failure_ = std::move(report); }

  /// Throws InputError if evaluations will not have the metric that chooses the best.
  void check_best_metric() const;
  /// Notes the score of the evaluation's step.
  void observe(const train::Evaluation& evaluation);
  /// Whether the step is one of the regular ones, the best so far or the last.
  bool is_due(int64_t step, bool is_last) const;
  /// Does nothing for a step that has failed before, or that has its checkpoint and no new score.
  void save(int64_t step);
  void wait();

  /// Whether the step was loaded, or its checkpoint is known to be published.
  bool is_saved(int64_t step) const { return saved_.step == step; }
  /// Whether its checkpoint was written without the score that an evaluation would have given it.
  bool lacks_score(int64_t step) const { return is_saved(step) && !saved_.has_score && has_best_metric(); }
  bool has_failed(int64_t step) const { return failed_step_ == step; }
  /// Lets a step that has failed be tried again.
  void forget_failure() { failed_step_ = -1; }

 private:
  struct Checkpoint {
    int64_t step = -1;
    bool has_score = false;
  };

  bool has_best_metric() const;
  bool is_better(double score) const;
  void write(int64_t step, const std::function<void()>& work);

  train::CheckpointOptions options_;
  std::vector<std::string> metric_names_;
  dist::Checkpointer checkpointer_;
  std::function<void(const Error&)> report_failure_;
  StateDict best_;  ///< Empty until there is a score.
  std::optional<double> score_;
  int64_t scored_step_ = -1;
  int64_t best_step_ = -1;
  int64_t failed_step_ = -1;
  std::optional<Checkpoint> writing_;
  Checkpoint saved_;
};

}  // namespace tessera::detail
