#pragma once

#include <optional>

#include "tools/trainer/evaluate.h"

namespace tessera::detail {

/// `train::evaluate` for a model that is scored again and again. The model's `Parallel` must outlive it.
class Evaluator {
 public:
  /// With `graph`, the work on a batch is recorded and replayed, unless it does something that a graph would refuse,
  /// or calls a user's functions or hooks.
  Evaluator(dist::Parallel& parallel, train::Task task, const train::EvaluateOptions& options,
            const std::optional<GraphOptions>& graph = {});

  /// `next_batch`, if set, stands in for `loader.next()`.
  train::Evaluation operator()(data::DataLoader& loader, const std::function<data::Batch()>& next_batch = {});

 private:
  /// The `MeanTotals::sums` of a global batch.
  Tensor totals_of(const data::Batch& batch, const dist::PassOptions& pass) const;
  Tensor totals_by_graph(data::Batch batch, const dist::PassOptions& pass);

  dist::Parallel* parallel_;
  train::Task task_;
  train::EvaluateOptions options_;
  std::vector<train::BatchFunction> functions_;  ///< The loss, and then the metrics.
  std::optional<GraphRunner> graph_;
  int64_t evaluations_ = 0;
};

}  // namespace tessera::detail
