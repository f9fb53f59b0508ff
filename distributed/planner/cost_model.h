#pragma once

#include <vector>

#include "distributed/planner/profile.h"

namespace tessera::detail {

/// How a layout splits the job's batch, for the data rank with the largest share.
struct BatchSplit {
  BatchSplit(const dist::TrainingJob& job, const dist::Layout& layout);

  int64_t share;
  int64_t micro_batch_size;
  int64_t micro_batches;
  /// Enough for every stage, and for reductions that outlast their pass, to reach a steady state.
  int played_micro_batches;
};

/// A layout's costs by arithmetic on a profile: quick enough to rank thousands of layouts, and to pick what to trace.
struct RoughCost {
  struct Stage {
    double peak_bytes = 0;
    double sent_bytes = 0;
    double kept_bytes = 0;  ///< For each micro-batch in flight.
  };

  std::vector<Stage> stages;
  double bubble = 0;
  double step_seconds = 0;

  double peak_bytes() const;
};

/// The layout's cost at each of `zero_stages`, in place of its own. Throws InputError if the model cannot be cut as the
/// layout asks.
std::vector<RoughCost> rough_costs(const dist::TrainingJob& job, const dist::Layout& layout,
                                   const std::vector<int>& zero_stages, const dist::Hardware& hardware,
                                   Profile& profile);

}  // namespace tessera::detail
