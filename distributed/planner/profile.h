#pragma once

#include <map>
#include <memory>
#include <vector>

#include "distributed/pipeline/mailbox.h"
#include "distributed/planner/simulated_rank.h"
#include "nn/segmented.h"

namespace tessera::detail {

/// What one micro-batch costs a tensor rank in one segment. The last segment includes the loss.
struct SegmentCost {
  double forward_seconds = 0;
  double backward_seconds = 0;
  double sent_bytes = 0;     ///< Among the tensor and context ranks.
  double kept_bytes = 0;     ///< From forward until backward.
  double working_bytes = 0;  ///< Beyond those, while a pass runs.
  MessageFormat input;
  MessageFormat input_gradient;
};

/// What one micro-batch leaves for later in one segment, where the backward pass is split.
struct DeferredCost {
  double seconds = 0;       ///< A part of `SegmentCost::backward_seconds`.
  double held_bytes = 0;    ///< For each micro-batch that waits.
  double summed_bytes = 0;  ///< Once, for all of them.
};

/// A tensor rank's state for one segment, before any sharding.
struct SegmentState {
  double weight_bytes = 0;
  double gradient_bytes = 0;
  double optimizer_bytes = 0;  ///< With the master weights.
};

/// Measures the segments of the uncut model, at a mesh's tensor and context sizes, and with or without
/// recomputation. A model that lists no segments is one.
class Profile {
 public:
  Profile(const dist::TrainingJob& job, const dist::Hardware& hardware, const dist::MeshOptions& mesh, bool recompute,
          int expert_ranks = 1);

  const nn::ModuleBase& model() const { return rank_->model(); }
  /// Null for a model that cannot be cut.
  const nn::Segmented* segmented() const { return segmented_; }
  const std::vector<SegmentState>& state() const { return state_; }
  const std::vector<SegmentCost>& costs(int64_t micro_batch_size);
  const std::vector<DeferredCost>& deferred_costs(int64_t micro_batch_size);
  /// See `recomputed_segments`.
  const std::vector<bool>& recomputed() const { return recomputed_; }

  /// The most ranks that can share the model's experts, which is 1 if it has none.
  int most_expert_ranks() const { return most_expert_ranks_; }
  /// The same measurements with that many expert ranks. They are made on first use.
  Profile& with_most_expert_ranks();

 private:
  std::vector<Tensor> run_segment(size_t index, const std::vector<Tensor>& inputs, const data::Batch& batch) const;

  const dist::TrainingJob& job_;
  dist::Hardware hardware_;
  int ranks_;
  int most_expert_ranks_ = 1;
  std::unique_ptr<Profile> with_most_expert_ranks_;
  std::unique_ptr<SimulatedRank> rank_;
  const nn::Segmented* segmented_ = nullptr;
  std::vector<SegmentState> state_;
  std::map<int64_t, std::vector<SegmentCost>> costs_;
  std::map<int64_t, std::vector<DeferredCost>> deferred_costs_;
  std::vector<bool> recomputed_;
};

/// Between the ranks of a group that covers `span` consecutive ranks.
double bandwidth_across(const dist::Hardware& hardware, int span);

}  // namespace tessera::detail
