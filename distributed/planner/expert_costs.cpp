#include "distributed/planner/expert_costs.h"

#include <cmath>

namespace tessera::detail {

ExpertCosts::ExpertCosts(Profile& profile, const dist::MeshOptions& mesh, const dist::Hardware& hardware,
                         int64_t micro_batch_size)
    : costs(profile.costs(micro_batch_size)), shared_state(profile.state()), expert_state(shared_state.size()) {
  if (mesh.expert == 1 || profile.most_expert_ranks() == 1) return;
  Profile& split = profile.with_most_expert_ranks();
  const std::vector<SegmentCost>& split_costs = split.costs(micro_batch_size);
  const auto share_elsewhere = [](int ranks) { return 1 - 1.0 / ranks; };
  const double most_elsewhere = share_elsewhere(profile.most_expert_ranks());
  // A profile times all its traffic on the links of the tensor and context ranks.
  const double extra_seconds_per_byte = 1 / bandwidth_across(hardware, mesh.tensor * mesh.expert) -
                                        1 / bandwidth_across(hardware, mesh.tensor * mesh.context);

  for (size_t index = 0; index < costs.size(); ++index) {
    SegmentCost& cost = costs[index];
    const double sent_without_tokens = cost.sent_bytes;
    for (const auto field : {&SegmentCost::forward_seconds, &SegmentCost::backward_seconds, &SegmentCost::sent_bytes,
                             &SegmentCost::kept_bytes, &SegmentCost::working_bytes}) {
      cost.*field = std::lerp(cost.*field, split_costs[index].*field, share_elsewhere(mesh.expert) / most_elsewhere);
    }
    const double extra_seconds = (cost.sent_bytes - sent_without_tokens) * extra_seconds_per_byte;
    cost.forward_seconds += extra_seconds / 2;
    cost.backward_seconds += extra_seconds / 2;

    for (const auto field :
         {&SegmentState::weight_bytes, &SegmentState::gradient_bytes, &SegmentState::optimizer_bytes}) {
      const double of_all_experts = (shared_state[index].*field - split.state()[index].*field) / most_elsewhere;
      shared_state[index].*field -= of_all_experts;
      expert_state[index].*field = of_all_experts / mesh.expert;
    }
  }
}

}  // namespace tessera::detail
