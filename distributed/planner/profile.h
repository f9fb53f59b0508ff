#pragma once

#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "distributed/parallel/parallel_state.h"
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

/// Measures the segments of the uncut model, on one of `tensor_ranks` ranks. A model that lists no segments is one.
/// Consecutive segments that cost the same in the first measurement are measured once from then on.
///
/// Building a large model takes longer than measuring it, so the variants of a profile share one.
class Profile {
 public:
  Profile(const dist::TrainingJob& job, const dist::Hardware& hardware, int tensor_ranks, int expert_ranks = 1);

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
  /// The same measurements with each sequence split among `context_ranks`, and after `recompute_layers` if asked. They
  /// are made on first use. Throws InputError if the job's sequences cannot be split so.
  Profile& variant(int context_ranks, bool recompute);

 private:
  Profile(Profile& plain, int context_ranks, bool recompute);

  int64_t sent_bytes() const { return rank_->sent_bytes() + context_world_.sent_bytes(); }
  /// The consecutive ranks that a segment's collectives cover.
  int span() const { return context_world_.size(); }
  std::vector<SegmentCost> measure(int64_t micro_batch_size, bool* is_checked = nullptr);
  std::vector<Tensor> run_segment(size_t index, const std::vector<Tensor>& inputs, const data::Batch& batch) const;

  const dist::TrainingJob& job_;
  dist::Hardware hardware_;
  int most_expert_ranks_ = 1;
  std::shared_ptr<SimulatedRank> rank_;
  const nn::Segmented* segmented_ = nullptr;
  std::vector<SegmentState> state_;
  std::vector<size_t> distinct_;  ///< The segments that are run. Each of the others repeats the one before it.
  std::map<int64_t, std::vector<SegmentCost>> costs_;
  std::map<int64_t, std::vector<DeferredCost>> deferred_costs_;
  std::vector<bool> recomputed_;
  std::unique_ptr<Profile> with_most_expert_ranks_;
  std::map<std::pair<int, bool>, std::unique_ptr<Profile>> variants_;

  Profile* plain_ = nullptr;  ///< The profile of which this is a variant.
  bool recomputes_ = false;
  std::vector<nn::ModuleBase*> to_recompute_;  ///< While it measures.
  dist::World context_world_;    ///< Of the tensor and context ranks. The model's own has no context axis.
  ParallelState context_state_;  ///< Only as much as a ContextPass reads.
};

/// Between the ranks of a group that covers `span` consecutive ranks.
double bandwidth_across(const dist::Hardware& hardware, int span);

}  // namespace tessera::detail
