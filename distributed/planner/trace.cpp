#include "distributed/planner/trace.h"

#include <algorithm>
#include <set>

#include "core/memory.h"
#include "distributed/pipeline/pipeline.h"

namespace tessera::detail {
namespace {

struct StageTrace {
  int64_t peak_bytes;
  int64_t sent_bytes;
};

StageTrace trace_stage(const dist::TrainingJob& job, const dist::Layout& layout, int stage, Profile& profile) {
  const BatchSplit batch(job, layout);
  // Measuring a profile allocates, so both sizes of micro-batch are looked up first.
  const auto& full = profile.costs(batch.micro_batch_size);
  const auto& last = profile.costs(batch.share - (batch.micro_batches - 1) * batch.micro_batch_size);
  const int64_t others = memory_stats(Device::meta()).allocated_bytes;

  SimulatedRank rank(job, layout, stage);
  Pipeline& pipeline = *ParallelAccess::state(rank.parallel()).pipeline;
  pipeline.formats().predict = [&](const Action& action) {
    const auto& costs = action.micro_batch + 1 == batch.micro_batches ? last : full;
    return action.pass == Pass::forward ? costs[pipeline.first_segment(action.chunk)].input
                                        : costs[pipeline.first_segment(action.chunk + 1)].input_gradient;
  };
  const data::Batch share = rank.make_batch(batch.share);
  const auto bytes_sent_for = [&](int64_t micro_batches) {
    const int64_t before = rank.sent_bytes();
    rank.step(share, std::min(batch.share, micro_batches * batch.micro_batch_size));
    return rank.sent_bytes() - before;
  };

  // The first step makes the optimizer's state. Traffic is linear in the number of micro-batches.
  const int64_t played = batch.played_micro_batches;
  const int64_t for_one = bytes_sent_for(1);
  reset_peak_memory_stats(Device::meta());
  const int64_t for_played = bytes_sent_for(played);
  const int64_t for_each = played > 1 ? (for_played - for_one) / (played - 1) : 0;
  return {.peak_bytes = memory_stats(Device::meta()).peak_allocated_bytes - others,
          .sent_bytes = for_played + (batch.micro_batches - played) * for_each};
}

/// The ends, whose embeddings and heads the rough cost knows least about, and the heaviest of those between.
std::set<int> stages_to_trace(const std::vector<RoughCost::Stage>& stages) {
  std::set<int> chosen{0, static_cast<int>(stages.size()) - 1};
  if (stages.size() <= 2) return chosen;
  for (const auto measure : {&RoughCost::Stage::peak_bytes, &RoughCost::Stage::sent_bytes}) {
    const auto heaviest = std::max_element(stages.begin() + 1, stages.end() - 1,
                                           [&](const auto& a, const auto& b) { return a.*measure < b.*measure; });
    chosen.insert(static_cast<int>(heaviest - stages.begin()));
  }
  return chosen;
}

}  // namespace

dist::LayoutEstimate trace_layout(const dist::TrainingJob& job, const dist::Layout& layout, const RoughCost& rough,
                                  Profile& profile) {
  const BatchSplit batch(job, layout);
  const bool keeps_all = traits_of(layout.schedule).keeps_all_activations && layout.mesh.pipeline > 1;
  const int64_t kept_untraced = keeps_all ? batch.micro_batches - batch.played_micro_batches : 0;
  dist::LayoutEstimate estimate{.layout = layout, .bubble = rough.bubble, .step_seconds = rough.step_seconds};
  for (const int stage : stages_to_trace(rough.stages)) {
    const StageTrace trace = trace_stage(job, layout, stage, profile);
    const auto kept = static_cast<int64_t>(rough.stages[stage].kept_bytes);
    estimate.peak_bytes = std::max(estimate.peak_bytes, trace.peak_bytes + kept_untraced * kept);
    estimate.sent_bytes = std::max(estimate.sent_bytes, trace.sent_bytes);
  }
  return estimate;
}

}  // namespace tessera::detail
