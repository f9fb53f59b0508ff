#pragma once

#include <vector>

#include "distributed/planner/profile.h"

namespace tessera::detail {

/// A rank's costs and state in each segment, on a mesh with any number n of expert ranks. Each is close to a + b / n,
/// so two profiles serve for every n: one with all the experts on a rank, and one with as few as possible.
struct ExpertCosts {
  ExpertCosts(Profile& profile, const dist::MeshOptions& mesh, const dist::Hardware& hardware,
              int64_t micro_batch_size);

  std::vector<SegmentCost> costs;
  std::vector<SegmentState> shared_state;  ///< What all gradient peers hold. With one expert rank, that is everything.
  std::vector<SegmentState> expert_state;  ///< The rank's own experts.
};

}  // namespace tessera::detail
