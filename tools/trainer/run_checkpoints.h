#pragma once

#include <optional>

#include "distributed/checkpoint.h"
#include "tools/trainer/callback.h"
#include "tools/trainer/options.h"

namespace tessera::detail {

/// A Trainer's checkpoints: which steps get one, and which is the best.
class RunCheckpoints {
 public:
  RunCheckpoints(const train::CheckpointOptions& options, const dist::ProcessGroup& group);
  RunCheckpoints(const RunCheckpoints&) = delete;
  RunCheckpoints& operator=(const RunCheckpoints&) = delete;

  dist::Checkpointer& checkpointer() { return checkpointer_; }
  std::optional<dist::CheckpointInfo> load_latest();

  /// Notes the score of the evaluation's step.
  void observe(const train::Evaluation& evaluation);
  /// Whether the step is one of the regular ones, the best so far or the last.
  bool is_due(int64_t step, bool is_last) const;
  /// Does nothing for a step that has its checkpoint.
  void save(int64_t step);

 private:
  bool is_better(double score) const;

  train::CheckpointOptions options_;
  dist::Checkpointer checkpointer_;
  StateDict best_;  ///< Empty until there is a score.
  std::optional<double> score_;
  int64_t scored_step_ = -1;
  int64_t best_step_ = -1;
  int64_t saved_step_ = -1;
};

}  // namespace tessera::detail
