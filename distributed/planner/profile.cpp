#include "distributed/planner/profile.h"

#include <algorithm>
#include <numeric>

#include "autograd/engine/deferred_gradients.h"
#include "autograd/modes.h"
#include "autograd/parameter/shard.h"
#include "core/dispatch/work_counter.h"
#include "core/memory.h"
#include "distributed/context_parallel/context_pass.h"
#include "distributed/expert_parallel/distribute_experts.h"
#include "distributed/pipeline/executor.h"
#include "distributed/pipeline/stages.h"

namespace tessera::detail {
namespace {

double live_bytes() { return static_cast<double>(memory_stats(Device::meta()).allocated_bytes); }

/// Measures one pass. Each kernel takes as long as its arithmetic, its memory traffic or its launch, whichever is most.
class PassMeter final : public LaunchObserver {
 public:
  PassMeter(const dist::Hardware& hardware, const SimulatedRank& rank)
      : hardware_(hardware), rank_(rank), sent_before_(rank.sent_bytes()), live_before_(live_bytes()) {
    reset_peak_memory_stats(Device::meta());
  }

  void on_launch(const Launch& launched) override {
    const Work work = work_of(launched);
    kernel_seconds_ +=
        std::max({work.flops / hardware_.flops, work.bytes / hardware_.memory_bandwidth, hardware_.launch_seconds});
    proceed(launched);
  }

  /// Adds the pass's traffic and working memory to `cost`, and returns its duration.
  double finish(SegmentCost& cost, int ranks) const {
    const auto sent = static_cast<double>(rank_.sent_bytes() - sent_before_);
    const auto peak = static_cast<double>(memory_stats(Device::meta()).peak_allocated_bytes);
    cost.sent_bytes += sent;
    cost.working_bytes = std::max(cost.working_bytes, peak - std::max(live_before_, live_bytes()));
    return kernel_seconds_ + sent / bandwidth_across(hardware_, ranks);
  }

  double growth() const { return live_bytes() - live_before_; }

 private:
  const dist::Hardware& hardware_;
  const SimulatedRank& rank_;
  int64_t sent_before_;
  double live_before_;
  double kernel_seconds_ = 0;
};

std::vector<Array> arrays_of(const std::vector<Tensor>& tensors) {
  std::vector<Array> arrays(tensors.size());
  std::transform(tensors.begin(), tensors.end(), arrays.begin(), array_or_none);
  return arrays;
}

SegmentState weights_and_gradients(const std::vector<Tensor>& tensors) {
  SegmentState state;
  for (const Tensor& tensor : tensors) {
    const Shard* shard = shard_of(impl_of(tensor));
    if (shard != nullptr && shard->weight.numel() == 0) continue;  // Another rank's expert.
    const auto bytes_as = [&](DType dtype) { return static_cast<double>(tensor.numel() * element_size(dtype)); };
    state.weight_bytes += bytes_as(tensor.dtype());
    if (tensor.requires_grad()) state.gradient_bytes += bytes_as(compute_type(tensor.dtype()));
  }
  return state;
}

}  // namespace

double bandwidth_across(const dist::Hardware& hardware, int span) {
  return span <= hardware.ranks_per_host ? hardware.host_bandwidth : hardware.network_bandwidth;
}

Profile::Profile(const dist::TrainingJob& job, const dist::Hardware& hardware, const dist::MeshOptions& mesh,
                 bool recompute, int expert_ranks)
    : job_(job), hardware_(hardware), ranks_(mesh.tensor * mesh.context) {
  const double before = live_bytes();
  constexpr int64_t few = 2;  // BatchNorm refuses a single value.
  const dist::Layout layout{.mesh = {.data = expert_ranks / std::gcd(expert_ranks, mesh.context),
                                     .tensor = mesh.tensor,
                                     .context = mesh.context,
                                     .expert = expert_ranks},
                            .micro_batch_size = few,
                            .recompute = recompute};
  rank_ = std::make_unique<SimulatedRank>(job, layout, 0);
  rank_->step(rank_->make_batch(few), few);
  most_expert_ranks_ = std::max(static_cast<int>(common_expert_count(rank_->model())), 1);

  // After a step, whatever is neither weight nor gradient is the optimizer's.
  const SegmentState whole = weights_and_gradients(rank_->model().parameters());
  const double optimizer_bytes = std::max(live_bytes() - before - whole.weight_bytes - whole.gradient_bytes, 0.0);
  if (!job.pass.forward) segmented_ = dynamic_cast<const nn::Segmented*>(&rank_->model());
  if (segmented_ != nullptr) recomputed_ = recomputed_segments(*segmented_);
  for (const std::vector<Tensor>& used : segmented_ != nullptr
                                             ? tensors_by_segment(*segmented_)
                                             : std::vector<std::vector<Tensor>>{rank_->model().parameters()}) {
    SegmentState& state = state_.emplace_back(weights_and_gradients(used));
    state.optimizer_bytes = optimizer_bytes * state.gradient_bytes / std::max(whole.gradient_bytes, 1.0);
  }

  // The first pass after an update does what no later micro-batch does: it fetches offloaded weights, and sets the
  // experts' reduced gradients aside.
  if (job.parallel.offload || expert_ranks > 1) {
    costs(few);
    costs_.clear();
  }
}

Profile& Profile::with_most_expert_ranks() {
  if (with_most_expert_ranks_ == nullptr) {
    const dist::Layout& layout = rank_->layout();
    with_most_expert_ranks_ =
        std::make_unique<Profile>(job_, hardware_, layout.mesh, layout.recompute, most_expert_ranks_);
  }
  return *with_most_expert_ranks_;
}

std::vector<Tensor> Profile::run_segment(size_t index, const std::vector<Tensor>& inputs,
                                         const data::Batch& batch) const {
  const AutocastGuard autocast(job_.pass.autocast);
  std::vector<Tensor> outputs = segmented_ != nullptr
                                    ? segmented_->segments()[index](inputs, side_inputs_of(batch, job_.pass))
                                    : std::vector{run_whole_model(rank_->model(), batch, job_.pass)};
  if (index + 1 < state_.size()) return outputs;
  return {job_.loss(outputs.at(0), batch)};
}

const std::vector<SegmentCost>& Profile::costs(int64_t micro_batch_size) {
  if (const auto known = costs_.find(micro_batch_size); known != costs_.end()) return known->second;
  std::vector<SegmentCost> costs(state_.size());
  const ParallelState& parallel = ParallelAccess::state(rank_->parallel());
  const data::Batch batch = own_tokens("planner", parallel, rank_->make_batch(micro_batch_size));
  const ContextPass split(parallel, batch);

  // The graph is cut at every segment, as a pipeline would cut it, so that each has a backward pass of its own.
  std::vector<ChunkGraph> chunk_graphs(costs.size());
  std::vector<Tensor> tensors{batch[0]};
  for (size_t index = 0; index < costs.size(); ++index) {
    SegmentCost& cost = costs[index];
    const PassMeter meter(hardware_, *rank_);
    cost.input = format_of(tensors);
    tensors =
        run_segment(index, chunk_graphs[index].make_inputs({cost.input, arrays_of(tensors)}, /*widens=*/false), batch);
    chunk_graphs[index].keep_outputs(tensors);
    cost.forward_seconds = meter.finish(cost, ranks_);
    cost.kept_bytes = meter.growth();
  }

  rank_->parallel().no_sync([&] {
    tensors.clear();
    for (size_t index = costs.size(); index-- > 0;) {
      const PassMeter meter(hardware_, *rank_);
      tensors = index + 1 == costs.size() ? chunk_graphs[index].backward_from_loss({})
                                          : chunk_graphs[index].backward(arrays_of(tensors), {});
      costs[index].input_gradient = format_of(tensors);
      costs[index].backward_seconds = meter.finish(costs[index], ranks_);
    }
  });
  return costs_[micro_batch_size] = std::move(costs);
}

const std::vector<DeferredCost>& Profile::deferred_costs(int64_t micro_batch_size) {
  if (const auto known = deferred_costs_.find(micro_batch_size); known != deferred_costs_.end()) return known->second;
  std::vector<DeferredCost> costs(state_.size());
  const ParallelState& parallel = ParallelAccess::state(rank_->parallel());
  const data::Batch batch = own_tokens("planner", parallel, rank_->make_batch(micro_batch_size));
  const ContextPass split(parallel, batch);
  std::vector<ChunkGraph> chunk_graphs(costs.size());
  std::vector<Tensor> tensors{batch[0]};
  for (size_t index = 0; index < costs.size(); ++index) {
    ChunkGraph& graph = chunk_graphs[index];
    tensors = run_segment(index, graph.make_inputs({format_of(tensors), arrays_of(tensors)}, /*widens=*/false), batch);
    graph.keep_outputs(tensors);
  }

  rank_->parallel().no_sync([&] {
    for (size_t index = costs.size(); index-- > 0;) {
      DeferredGradients deferred;
      tensors = index + 1 == costs.size() ? chunk_graphs[index].backward_from_loss({.deferred = &deferred})
                                          : chunk_graphs[index].backward(arrays_of(tensors), {.deferred = &deferred});
      const auto summed = static_cast<double>(deferred.summed_bytes());
      const PassMeter meter(hardware_, *rank_);
      deferred.complete_oldest();
      SegmentCost unused;
      costs[index] = {meter.finish(unused, ranks_), std::max(-meter.growth() - summed, 0.0), summed};
    }
  });
  return deferred_costs_[micro_batch_size] = std::move(costs);
}

}  // namespace tessera::detail
