#include "distributed/planner/profile.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <ranges>
#include <tuple>

#include "autograd/engine/deferred_gradients.h"
#include "autograd/modes.h"
#include "autograd/parameter/shard.h"
#include "core/dispatch/work_counter.h"
#include "core/memory.h"
#include "distributed/collectives/group_access.h"
#include "distributed/context_parallel/context_pass.h"
#include "distributed/expert_parallel/distribute_experts.h"
#include "distributed/pipeline/executor.h"
#include "distributed/pipeline/stages.h"
#include "nn/module_state.h"

namespace tessera::detail {
namespace {

constexpr int64_t few_samples = 2;  // BatchNorm refuses a single value.

double live_bytes() { return static_cast<double>(memory_stats(Device::meta()).allocated_bytes); }

/// Measures one pass. Each kernel takes as long as its arithmetic, its memory traffic or its launch, whichever is most.
class PassMeter final : public LaunchObserver {
 public:
  /// `sent_bytes` is the rank's count so far, here and in `finish`.
  PassMeter(const dist::Hardware& hardware, int64_t sent_bytes)
      : hardware_(hardware), sent_before_(sent_bytes), live_before_(live_bytes()) {
    reset_peak_memory_stats(Device::meta());
  }

  void on_launch(const Launch& launched) override {
    const Work work = work_of(launched);
    kernel_seconds_ +=
        std::max({work.flops / hardware_.flops, work.bytes / hardware_.memory_bandwidth, hardware_.launch_seconds});
    proceed(launched);
  }

  /// Adds the pass's traffic and working memory to `cost`, and returns its duration.
  double finish(SegmentCost& cost, int64_t sent_bytes, int ranks) const {
    const auto sent = static_cast<double>(sent_bytes - sent_before_);
    const auto peak = static_cast<double>(memory_stats(Device::meta()).peak_allocated_bytes);
    cost.sent_bytes += sent;
    cost.working_bytes = std::max(cost.working_bytes, peak - std::max(live_before_, live_bytes()));
    return kernel_seconds_ + sent / bandwidth_across(hardware_, ranks);
  }

  double growth() const { return live_bytes() - live_before_; }

 private:
  const dist::Hardware& hardware_;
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

bool is_same_format(const MessageFormat& a, const MessageFormat& b) {
  const auto fields = [](const TensorFormat& each) {
    return std::tie(each.defined, each.requires_grad, each.on_host, each.dtype, each.shape, each.strides);
  };
  return std::ranges::equal(a.tensors, b.tensors, {}, fields, fields);
}

/// Leaves out each segment that has the state and costs of the one before it, and passes on tensors like those that it
/// takes. The others run just the same without it.
std::vector<size_t> distinct_segments(const std::vector<SegmentCost>& costs, const std::vector<SegmentState>& state) {
  const auto figures = [&](size_t index) {
    const SegmentCost& cost = costs[index];
    return std::tuple(cost.forward_seconds, cost.backward_seconds, cost.sent_bytes, cost.kept_bytes, cost.working_bytes,
                      state[index].weight_bytes, state[index].gradient_bytes);
  };
  const auto keeps_formats = [&](size_t index) {
    return is_same_format(costs[index].input, costs[index + 1].input) &&
           is_same_format(costs[index].input_gradient, costs[index + 1].input_gradient);
  };
  std::vector<size_t> distinct{0};
  for (size_t index = 1; index < costs.size(); ++index) {
    const bool repeats = index + 1 < costs.size() && figures(index) == figures(index - 1) && keeps_formats(index - 1) &&
                         keeps_formats(index);
    if (!repeats) distinct.push_back(index);
  }
  return distinct;
}

template <class Cost>
std::vector<Cost> with_repeats(std::vector<Cost> costs, const std::vector<size_t>& distinct) {
  for (size_t index = 1; index < costs.size(); ++index) {
    if (!std::ranges::binary_search(distinct, index)) costs[index] = costs[index - 1];
  }
  return costs;
}

/// Modules that recompute for as long as this lives.
class RecomputeGuard {
 public:
  explicit RecomputeGuard(const std::vector<nn::ModuleBase*>& modules) : modules_(modules) { set(true); }
  ~RecomputeGuard() { set(false); }
  RecomputeGuard(const RecomputeGuard&) = delete;
  RecomputeGuard& operator=(const RecomputeGuard&) = delete;

 private:
  void set(bool enabled) const {
    for (nn::ModuleBase* module : modules_) module->set_recompute(enabled);
  }

  const std::vector<nn::ModuleBase*>& modules_;
};

}  // namespace

double bandwidth_across(const dist::Hardware& hardware, int span) {
  return span <= hardware.ranks_per_host ? hardware.host_bandwidth : hardware.network_bandwidth;
}

Profile::Profile(const dist::TrainingJob& job, const dist::Hardware& hardware, int tensor_ranks, int expert_ranks)
    : job_(job), hardware_(hardware), context_world_(simulated_world(0, tensor_ranks)) {
  const double before = live_bytes();
  const dist::Layout layout{.mesh = {.data = expert_ranks, .tensor = tensor_ranks, .expert = expert_ranks},
                            .micro_batch_size = few_samples};
  rank_ = std::make_shared<SimulatedRank>(job, layout, 0);
  rank_->step(rank_->make_batch(few_samples), few_samples);
  context_state_.mesh = dist::Mesh(context_world_, {.tensor = tensor_ranks});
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

  distinct_.resize(state_.size());
  std::iota(distinct_.begin(), distinct_.end(), 0);
  // These costs are not kept, because the first pass after an update does what no later micro-batch does: it fetches
  // offloaded weights, and sets the experts' reduced gradients aside.
  distinct_ = distinct_segments(measure(few_samples), state_);
}

Profile::Profile(Profile& plain, int context_ranks, bool recompute)
    : job_(plain.job_),
      hardware_(plain.hardware_),
      most_expert_ranks_(plain.most_expert_ranks_),
      rank_(plain.rank_),
      segmented_(plain.segmented_),
      state_(plain.state_),
      distinct_(plain.distinct_),
      recomputed_(plain.recomputed_),
      plain_(&plain),
      recomputes_(recompute),
      context_world_(simulated_world(0, rank_->layout().mesh.tensor * context_ranks)) {
  context_state_.model = &rank_->model();
  context_state_.mesh = dist::Mesh(context_world_, {.tensor = rank_->layout().mesh.tensor, .context = context_ranks});
  context_state_.options = job_.parallel;
  check_context_axis(context_state_);
  if (bool is_checked = false; context_ranks > 1) measure(few_samples, &is_checked);
  if (!recompute) return;

  const auto recomputes = [](const nn::ModuleBase* module) { return ModuleAccess::state(*module).recompute; };
  for (const auto& [path, module] : model().named_modules()) {
    if (!recomputes(module)) to_recompute_.push_back(module);
  }
  recompute_layers(rank_->model());
  std::erase_if(to_recompute_, std::not_fn(recomputes));
  const RecomputeGuard until_the_end(to_recompute_);
  if (segmented_ != nullptr) recomputed_ = recomputed_segments(*segmented_);
}

Profile& Profile::with_most_expert_ranks() {
  if (plain_ != nullptr)
    return plain_->with_most_expert_ranks().variant(context_state_.mesh.context().size(), recomputes_);
  if (with_most_expert_ranks_ == nullptr) {
    with_most_expert_ranks_ =
        std::make_unique<Profile>(job_, hardware_, rank_->layout().mesh.tensor, most_expert_ranks_);
  }
  return *with_most_expert_ranks_;
}

Profile& Profile::variant(int context_ranks, bool recompute) {
  if (context_ranks == 1 && !recompute) return *this;
  std::unique_ptr<Profile>& known = variants_[{context_ranks, recompute}];
  if (known == nullptr) known.reset(new Profile(*this, context_ranks, recompute));
  return *known;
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
  return costs_[micro_batch_size] = measure(micro_batch_size);
}

std::vector<SegmentCost> Profile::measure(int64_t micro_batch_size, bool* is_checked) {
  std::vector<SegmentCost> costs(state_.size());
  const RecomputeGuard recomputing(to_recompute_);
  const data::Batch batch = own_tokens("planner", context_state_, rank_->make_batch(micro_batch_size));
  const ContextPass split(context_state_, batch, is_checked);

  // The graph is cut at every segment, as a pipeline would cut it, so that each has a backward pass of its own.
  std::vector<ChunkGraph> chunk_graphs(costs.size());
  std::vector<Tensor> tensors{batch[0]};
  for (const size_t index : distinct_) {
    SegmentCost& cost = costs[index];
    const PassMeter meter(hardware_, sent_bytes());
    cost.input = format_of(tensors);
    tensors =
        run_segment(index, chunk_graphs[index].make_inputs({cost.input, arrays_of(tensors)}, /*widens=*/false), batch);
    chunk_graphs[index].keep_outputs(tensors);
    cost.forward_seconds = meter.finish(cost, sent_bytes(), span());
    cost.kept_bytes = meter.growth();
  }

  rank_->parallel().no_sync([&] {
    tensors.clear();
    for (const size_t index : std::views::reverse(distinct_)) {
      const PassMeter meter(hardware_, sent_bytes());
      tensors = index + 1 == costs.size() ? chunk_graphs[index].backward_from_loss({})
                                          : chunk_graphs[index].backward(arrays_of(tensors), {});
      costs[index].input_gradient = format_of(tensors);
      costs[index].backward_seconds = meter.finish(costs[index], sent_bytes(), span());
    }
  });
  return with_repeats(std::move(costs), distinct_);
}

const std::vector<DeferredCost>& Profile::deferred_costs(int64_t micro_batch_size) {
  if (const auto known = deferred_costs_.find(micro_batch_size); known != deferred_costs_.end()) return known->second;
  std::vector<DeferredCost> costs(state_.size());
  const RecomputeGuard recomputing(to_recompute_);
  const data::Batch batch = own_tokens("planner", context_state_, rank_->make_batch(micro_batch_size));
  const ContextPass split(context_state_, batch);
  std::vector<ChunkGraph> chunk_graphs(costs.size());
  std::vector<Tensor> tensors{batch[0]};
  for (const size_t index : distinct_) {
    ChunkGraph& graph = chunk_graphs[index];
    tensors = run_segment(index, graph.make_inputs({format_of(tensors), arrays_of(tensors)}, /*widens=*/false), batch);
    graph.keep_outputs(tensors);
  }

  rank_->parallel().no_sync([&] {
    for (const size_t index : std::views::reverse(distinct_)) {
      DeferredGradients deferred;
      tensors = index + 1 == costs.size() ? chunk_graphs[index].backward_from_loss({.deferred = &deferred})
                                          : chunk_graphs[index].backward(arrays_of(tensors), {.deferred = &deferred});
      const auto summed = static_cast<double>(deferred.summed_bytes());
      const PassMeter meter(hardware_, sent_bytes());
      deferred.complete_oldest();
      SegmentCost unused;
      costs[index] = {meter.finish(unused, sent_bytes(), span()), std::max(-meter.growth() - summed, 0.0), summed};
    }
  });
  return deferred_costs_[micro_batch_size] = with_repeats(std::move(costs), distinct_);
}

}  // namespace tessera::detail
