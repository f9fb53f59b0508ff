#include "distributed/planner/cost_model.h"

#include <algorithm>
#include <numeric>

#include "core/errors/fail.h"
#include "distributed/parallel/mesh_axes.h"
#include "distributed/pipeline/schedule.h"
#include "distributed/pipeline/stages.h"
#include "distributed/planner/expert_costs.h"
#include "distributed/sharding/buckets.h"

namespace tessera::detail {
namespace {

/// Sums over a stage's chunks, for one micro-batch.
struct StageLoad {
  SegmentState state;
  double seconds = 0;
  double tensor_bytes = 0;
  double cut_bytes = 0;
  double kept_bytes = 0;
  double working_bytes = 0;
};

struct Loads {
  std::vector<StageLoad> stages;
  // By chunk.
  std::vector<double> forward_seconds;
  std::vector<double> backward_seconds;
  std::vector<double> kept_bytes;
  std::vector<double> weight_seconds;
  std::vector<double> deferred_bytes;
};

double bytes_of(const MessageFormat& format) {
  double bytes = 0;
  for (const TensorFormat& tensor : format.tensors) {
    if (tensor.defined) bytes += static_cast<double>(tensor.shape.numel() * element_size(tensor.dtype));
  }
  return bytes;
}

Loads add_up(const std::vector<SegmentCost>& costs, const std::vector<SegmentState>& state,
             const std::vector<size_t>& bounds, const Schedule& schedule) {
  const std::vector<double> zeros(bounds.size() - 1);
  Loads loads{std::vector<StageLoad>(schedule.workload().stages), zeros, zeros, zeros, zeros, zeros};
  for (size_t chunk = 0; chunk < zeros.size(); ++chunk) {
    StageLoad& stage = loads.stages[schedule.stage_of({Pass::forward, static_cast<int>(chunk), 0})];
    for (size_t segment = bounds[chunk]; segment < bounds[chunk + 1]; ++segment) {
      const SegmentCost& cost = costs[segment];
      loads.forward_seconds[chunk] += cost.forward_seconds;
      loads.backward_seconds[chunk] += cost.backward_seconds;
      loads.kept_bytes[chunk] += cost.kept_bytes;
      stage.tensor_bytes += cost.sent_bytes;
      stage.working_bytes = std::max(stage.working_bytes, cost.working_bytes);
      stage.state.weight_bytes += state[segment].weight_bytes;
      stage.state.gradient_bytes += state[segment].gradient_bytes;
      stage.state.optimizer_bytes += state[segment].optimizer_bytes;
    }
    stage.seconds += loads.forward_seconds[chunk] + loads.backward_seconds[chunk];
    stage.kept_bytes += loads.kept_bytes[chunk];
    const auto sends = [&](Pass pass) {
      const Action action{pass, static_cast<int>(chunk), 0};
      const std::optional<Action> next = schedule.consumer(action);
      return next && schedule.stage_of(*next) != schedule.stage_of(action);
    };
    if (sends(Pass::backward)) stage.cut_bytes += bytes_of(costs[bounds[chunk]].input_gradient);
    if (sends(Pass::forward)) stage.cut_bytes += bytes_of(costs[bounds[chunk + 1]].input);
  }
  return loads;
}

/// Adds what the chunks leave for their weight passes.
void add_deferred(Loads& loads, Profile& profile, int64_t micro_batch_size, const std::vector<size_t>& bounds,
                  const Schedule& schedule) {
  for (int chunk = 0; chunk < schedule.workload().chunks; ++chunk) {
    const Action backward{Pass::backward, chunk, 0};
    if (!schedule.defers_weights(backward) || !can_defer_weights(profile.recomputed(), bounds, chunk)) continue;
    const std::vector<DeferredCost>& costs = profile.deferred_costs(micro_batch_size);
    double seconds = 0;
    for (size_t segment = bounds[chunk]; segment < bounds[chunk + 1]; ++segment) {
      seconds += costs[segment].seconds;
      loads.deferred_bytes[chunk] += costs[segment].held_bytes;
      loads.stages[schedule.stage_of(backward)].working_bytes += costs[segment].summed_bytes;
    }
    loads.weight_seconds[chunk] = std::min(seconds, loads.backward_seconds[chunk]);
  }
}

double most_kept(const std::vector<Action>& actions, const Loads& loads) {
  double kept = 0;
  double most = 0;
  for (const Action& action : actions) {
    if (action.pass == Pass::forward) kept += loads.kept_bytes[action.chunk];
    if (action.pass == Pass::backward) kept += loads.deferred_bytes[action.chunk] - loads.kept_bytes[action.chunk];
    if (action.pass == Pass::weights) kept -= loads.deferred_bytes[action.chunk];
    most = std::max(most, kept);
  }
  return most;
}

/// The ZeRO formulas, for `ranks` gradient peers of which `shards` ranks share one copy.
struct Sharding {
  int stage;
  double ranks;
  double shards;
  bool offloads;

  double optimizer_bytes(const SegmentState& state) const { return state.optimizer_bytes / shards; }

  double held_bytes(const SegmentState& state) const {
    return state.weight_bytes / (stage >= 3 ? shards : 1) + state.gradient_bytes / (stage >= 2 ? shards : 1) +
           (offloads ? 0 : optimizer_bytes(state));
  }

  double sent_bytes(const SegmentState& state, double micro_batches) const {
    const double scatters = stage >= 2 ? micro_batches : 1;
    const double gathers = stage >= 3 ? 2 * micro_batches : 1;
    const double among_shards = (1 - 1 / shards) * (scatters * state.gradient_bytes + gathers * state.weight_bytes);
    return among_shards + 2 * (1 - shards / ranks) * state.gradient_bytes / shards;
  }

  /// The same among the replicas of an expert.
  Sharding of_experts(int expert_ranks) const {
    const int expert_shards = expert_shard_count(static_cast<int>(shards), expert_ranks);
    return {stage, ranks / expert_ranks, static_cast<double>(expert_shards), offloads};
  }
};

Sharding zero_sharding(const dist::ParallelOptions& options, int stage, int data_ranks) {
  const int group = options.zero_group > 0 ? options.zero_group : data_ranks;
  if (data_ranks % group != 0)
    fail<InputError>("planner: a ZeRO group of {} does not divide {} ranks", group, data_ranks);
  return {stage, static_cast<double>(data_ranks), stage == 0 ? 1.0 : group, options.offload};
}

std::vector<size_t> bounds_of(const Profile& profile, int stages, const dist::PipelineOptions& options) {
  if (stages == 1) return {0, profile.state().size()};
  if (profile.segmented() == nullptr) fail<InputError>("planner: only an nn::Segmented model has {} stages", stages);
  return chunk_bounds(profile.segmented()->segments(), stages, options);
}

/// The forward passes in which a BalancePass counts the routing.
double counting_seconds(const std::vector<double>& forward_by_chunk, int stages, double micro_batches) {
  const double forward = std::reduce(forward_by_chunk.begin(), forward_by_chunk.end());
  return (micro_batches - 1) * forward / stages + (stages > 1 ? forward : 0);
}

}  // namespace

BatchSplit::BatchSplit(const dist::TrainingJob& job, const dist::Layout& layout)
    : share((job.batch_size - 1) / sample_rank_count(layout.mesh) + 1),
      micro_batch_size(std::min(layout.micro_batch_size, share)),
      micro_batches((share + micro_batch_size - 1) / micro_batch_size),
      played_micro_batches(static_cast<int>(std::min<int64_t>(micro_batches, std::max(2 * layout.mesh.pipeline, 3)))) {}

double RoughCost::peak_bytes() const {
  double peak = 0;
  for (const Stage& stage : stages) peak = std::max(peak, stage.peak_bytes);
  return peak;
}

std::vector<RoughCost> rough_costs(const dist::TrainingJob& job, const dist::Layout& layout,
                                   const std::vector<int>& zero_stages, const dist::Hardware& hardware,
                                   Profile& profile) {
  const dist::MeshOptions& mesh = layout.mesh;
  const dist::ParallelOptions options = parallel_options(job, layout);
  const std::vector<size_t> bounds = bounds_of(profile, mesh.pipeline, options.pipeline);
  const BatchSplit batch(job, layout);
  const auto micro_batches = static_cast<double>(batch.micro_batches);
  const Workload work{mesh.pipeline, static_cast<int>(bounds.size()) - 1, batch.played_micro_batches};
  const Schedule schedule(mesh.pipeline > 1 ? layout.schedule : dist::Layout().schedule, work);
  const ExpertCosts segments(profile, mesh, hardware, batch.micro_batch_size);
  const Loads expert_loads = add_up(segments.costs, segments.expert_state, bounds, schedule);
  Loads loads = add_up(segments.costs, segments.shared_state, bounds, schedule);
  add_deferred(loads, profile, batch.micro_batch_size, bounds, schedule);

  // What no ZeRO stage changes.
  const double cut_bandwidth = bandwidth_across(hardware, span_of(mesh, &AxisRoles::splits_layers));
  RoughCost of_passes;
  double slowest = 0;
  double busy = 0;
  double cut_latency = 0;
  for (int stage = 0; stage < mesh.pipeline; ++stage) {
    const StageLoad& load = loads.stages[stage];
    of_passes.stages.push_back({.peak_bytes = most_kept(schedule.actions(stage), loads) + load.working_bytes,
                                .sent_bytes = micro_batches * (load.tensor_bytes + load.cut_bytes),
                                .kept_bytes = load.kept_bytes});
    slowest = std::max({slowest, load.seconds, load.cut_bytes / cut_bandwidth});
    cut_latency += load.cut_bytes / cut_bandwidth;
    busy += load.seconds * micro_batches / mesh.pipeline;
  }
  const double passes = schedule.duration(loads.forward_seconds, loads.backward_seconds, loads.weight_seconds) +
                        (micro_batches - batch.played_micro_batches) * slowest;
  of_passes.bubble = mesh.pipeline == 1 ? 0 : 1 - busy / passes;
  of_passes.step_seconds = passes + cut_latency;
  if (job.pass.balance_loss != 0)
    of_passes.step_seconds += counting_seconds(loads.forward_seconds, mesh.pipeline, micro_batches);

  const double data_bandwidth = bandwidth_across(hardware, span_of(mesh, &AxisRoles::holds_gradient_peers));
  std::vector<RoughCost> costs;
  for (const int zero_stage : zero_stages) {
    const Sharding sharding = zero_sharding(options, zero_stage, gradient_peer_count(mesh));
    const Sharding expert_sharding = sharding.of_experts(mesh.expert);
    RoughCost& cost = costs.emplace_back(of_passes);
    double longest_tail = 0;
    for (int stage = 0; stage < mesh.pipeline; ++stage) {
      const StageLoad& load = loads.stages[stage];
      const SegmentState& experts = expert_loads.stages[stage].state;
      const double data_bytes =
          sharding.sent_bytes(load.state, micro_batches) + expert_sharding.sent_bytes(experts, micro_batches);
      cost.stages[stage].peak_bytes += sharding.held_bytes(load.state) + expert_sharding.held_bytes(experts);
      cost.stages[stage].sent_bytes += data_bytes;

      // Traffic among data ranks hides behind the passes that it overlaps. An update reads and writes its state.
      const double overlap = load.seconds * (zero_stage >= 2 ? micro_batches : 1);
      const double optimizer_bytes = sharding.optimizer_bytes(load.state) + expert_sharding.optimizer_bytes(experts);
      const double update = 2 * optimizer_bytes / hardware.memory_bandwidth;
      longest_tail = std::max(longest_tail, std::max(data_bytes / data_bandwidth - overlap, 0.0) + update);
    }
    cost.step_seconds += longest_tail;
  }
  return costs;
}

}  // namespace tessera::detail
