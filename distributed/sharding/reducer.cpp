#include "distributed/sharding/reducer.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "autograd/engine/backward.h"
#include "autograd/modes.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/join.h"
#include "autograd/parameter/leaf.h"
#include "core/array/array_ops.h"
#include "core/array/host_transfers.h"
#include "core/array/storage.h"
#include "core/errors/fail.h"
#include "core/graph/recording.h"
#include "core/ops/host.h"

namespace tessera::detail {

/// The sink of a parameter whose gradient is a slice of a bucket. It may outlive its reducer, so it checks that the
/// engine is alive before it calls one.
class BucketSink : public GradientSink {
 public:
  /// `gradients` is null for a parameter that is frozen, or that only other ranks hold.
  BucketSink(const FlatParameter& parameter, Reducer& reducer, Reducer::Gradients* gradients)
      : GradientSink(parameter.impl()), parameter_(parameter), reducer_(reducer), gradients_(gradients) {
    if (gradients == nullptr) {
      const Array& weight = shard_of(leaf())->weight;
      owned_ = Array::empty({0}, compute_type(weight.dtype()), weight.device());
      return;
    }
    const Bucket& bucket = *parameter.bucket;
    slice_ = parameter.in_whole(bucket.grads);
    owned_ = parameter.in_shard(bucket.offloaded_grad.defined() ? bucket.offloaded_grad : bucket.grad_shard);
  }

  void expect() override {
    owner_of(leaf())->join_backward();
    run_with_leaves([this] { reducer_.expect(parameter_, gradients_); });
  }

  void complete() override {
    const auto alive = owner_of(leaf());
    reducer_.complete(*gradients_);
  }

  /// Hooks see this rank's own gradient, before it is reduced.
  Array expose() override {
    if (is_open() && !is_whole_after_reduction() && context().backward_pass == nullptr) {
      fail("grad: the gradient of '{}' is sharded or offloaded; read it with Parallel::full_grad",
           path_of(leaf().leaf->scope.get()));
    }
    return state().local;
  }

  const Array& local_memory() const override { return slice_; }
  const Array& owned_memory() const override { return owned_; }

  /// A pass also changes the sinks of parameters that this rank never touches, so the reducer declares them all.
  void declare(graphs::HostState& /*host*/) override {}

  // The reducer calls the rest.

  void declare_with_bucket(graphs::HostState& host) { GradientSink::declare(host); }

  /// Whether a pass has begun since the last `clear`.
  bool is_open() const { return state().presence != Presence::absent; }
  bool is_used() const { return state().presence == Presence::present; }

  /// `earlier` is the bucket's, or undefined. A gradient that has been cleared must not live on there.
  void open(const Array& earlier) {
    if (is_open()) return;
    state().presence = Presence::undecided;
    if (earlier.defined()) fill(parameter_.in_shard(earlier), 0);
  }

  /// Every rank must hold a parameter's gradient at one scale, also a rank that does not use it.
  void match_scale_of_pass(const Array& earlier) {
    const Array scale = scaling_of_this_pass() != nullptr ? scale_in_this_pass(leaf()) : Array();
    if (is_same_scale(state().scale, scale)) return;
    for (const Array& held : {state().local, parameter_.in_shard(earlier)}) {
      if (held.defined()) copy_into(held, rescale(held, state().scale, scale, held.dtype()));
    }
    state().scale = scale;
  }

  /// Makes the slice hold this rank's contribution, which is zero if it has made none.
  void fill_slice() {
    if (!state().local.defined()) fill(state().local = slice_, 0);
  }
  /// Notes that the slice's contents have moved on, so the next contribution overwrites it.
  void empty_slice() { state().local = {}; }

  void decide(bool is_used_anywhere) {
    if (is_used_anywhere) {
      state().presence = Presence::present;
    } else {
      clear();
    }
  }

 protected:
  /// Whether the slice ends up holding the gradient that the optimizer uses.
  virtual bool is_whole_after_reduction() const { return false; }

 private:
  const FlatParameter& parameter_;
  Reducer& reducer_;
  Reducer::Gradients* gradients_;
  Array slice_;
  Array owned_;
};

namespace {

using dist::ReduceOp;

Array earlier_of(const Reducer::Gradients& gradients) {
  return gradients.state.has_earlier ? gradients.earlier : Array();
}

bool has_reached_every_unit(const FlatModel& flat) {
  return std::ranges::none_of(flat.units, [](const Unit& unit) { return unit.is_ahead; });
}

/// ZeRO 0 and 1. Every rank keeps a whole buffer for each bucket. Passes accumulate there, and the last one reduces it
/// in place.
class ReplicatedReducer final : public Reducer {
 public:
  ReplicatedReducer(FlatModel& flat, bool overlaps) : Reducer(flat, overlaps) {}

 private:
  class Sink final : public BucketSink {
   public:
    using BucketSink::BucketSink;
    bool is_whole = false;

   private:
    Array reserved_buffer() override { return local_memory(); }
    bool is_whole_after_reduction() const override { return is_whole; }
  };

  std::shared_ptr<BucketSink> make_sink(const FlatParameter& parameter, Gradients* gradients) override {
    const auto sink = std::make_shared<Sink>(parameter, *this, gradients);
    sink->is_whole = gradients != nullptr && gradients->bucket->groups().shard_count == 1 &&
                     !gradients->bucket->offloaded_grad.defined();
    return sink;
  }

  bool scatters_in_pass(bool is_last) const override { return is_last && overlaps(); }

  /// The result of a plain averaging all-reduce stays in place. Any other moves to a second shard, which only a loop
  /// that adds to reduced gradients ever allocates.
  void keep_scattered(Gradients& gradients) override {
    const ShardGroups& groups = gradients.bucket->groups();
    if (groups.shard_count == 1 && groups.losses_per_gradient == 1) return;
    const Array& shard = gradients.bucket->grad_shard;
    if (!gradients.earlier.defined()) gradients.earlier = Array::empty_like(shard);
    copy_into(gradients.earlier, shard);
    gradients.state.has_earlier = true;
    for (const auto& sink : gradients.sinks) sink->empty_slice();
  }

  void scatter(Gradients& gradients) override {
    for (const auto& sink : gradients.sinks) sink->fill_slice();
    post(*gradients.bucket, gradients.bucket->grad_shard, earlier_of(gradients));
    gradients.state.has_earlier = false;
  }
};

/// ZeRO 2 and 3. A bucket's whole buffer has memory only from its first contribution in a pass to the end of its
/// reduce-scatter. Every pass reduces, and the results accumulate in the shard, which is therefore `earlier` too.
class ShardedReducer final : public Reducer {
 public:
  ShardedReducer(FlatModel& flat, bool overlaps) : Reducer(flat, overlaps) {}

 private:
  class Sink final : public BucketSink {
   public:
    Sink(const FlatParameter& parameter, ShardedReducer& reducer, Gradients* gradients)
        : BucketSink(parameter, reducer, gradients), reducer_(reducer) {}

   private:
    Array reserved_buffer() override {
      const auto alive = owner_of(leaf());
      reducer_.acquire(local_memory());
      return local_memory();
    }

    ShardedReducer& reducer_;
  };

  std::shared_ptr<BucketSink> make_sink(const FlatParameter& parameter, Gradients* gradients) override {
    return std::make_shared<Sink>(parameter, *this, gradients);
  }

  bool scatters_in_pass(bool /*is_last*/) const override { return true; }
  void keep_scattered(Gradients& /*gradients*/) override {}

  void scatter(Gradients& gradients) override {
    const Bucket& bucket = *gradients.bucket;
    acquire(bucket.grads);
    for (const auto& sink : gradients.sinks) {
      sink->fill_slice();
      sink->empty_slice();
    }
    const Array addend = gradients.state.has_earlier ? Array::empty_like(bucket.grad_shard) : Array();
    post(bucket, addend.defined() ? addend : bucket.grad_shard, addend);
    gradients.state.has_earlier = true;
    if (!overlaps() && may_wait()) drain();
  }

  void retire_oldest() override {
    const Bucket& bucket = *in_flight().front().bucket;
    Reducer::retire_oldest();
    bucket.grads.storage()->release();
  }

  void acquire(const Array& buffer) {
    if (buffer.storage()->is_resident()) return;
    // One reduction overlaps with the work that fills the next bucket, and older ones give their memory back.
    while (in_flight().size() > 1 && may_wait()) retire_oldest();
    buffer.storage()->acquire();
  }

  /// A rank that skips a unit cannot know which weights the others need before they can reduce, as when they recompute
  /// several units at once. So it waits for no reduction until it has started every all-gather.
  bool may_wait() const {
    const auto is_skipped = [this](const Gradients* gradients) {
      const Bucket& bucket = *gradients->bucket;
      const Unit* unit = bucket.kind.unit;
      return unit != nullptr && !unit->spans_pass() && bucket.serves(chunk()) && !gradients->expected &&
             std::ranges::any_of(bucket.parameters,
                                 [](const FlatParameter* each) { return each->impl().requires_grad; });
    };
    return has_reached_every_unit(flat()) || std::ranges::none_of(order(), is_skipped);
  }
};

/// Leaves each finished sum on one rank of its group, so that the next sum counts it once.
void keep_sums_once(const Bucket& bucket) {
  for (const auto& [group, op, parameters] : bucket.reductions) {
    if (op != ReduceOp::sum || group.rank() == 0) continue;
    if (parameters.empty()) fill(bucket.grad_shard, 0);
    for (const FlatParameter* parameter : parameters) fill(parameter->in_shard(bucket.grad_shard), 0);
  }
}

/// One of a bucket's reductions, from its start until `wait`.
class RunningReduction {
 public:
  RunningReduction(const Bucket& bucket, const Reduction& reduction) {
    for (const FlatParameter* parameter : reduction.parameters)
      parts_.push_back(wrap(parameter->in_shard(bucket.grad_shard)));
    message_ = parts_.empty() ? wrap(bucket.grad_shard) : cat(parts_);
    work_ = reduction.group.all_reduce(message_, reduction.op);
  }

  void wait() {
    work_.wait();
    int64_t first = 0;
    for (const Tensor& part : parts_) {
      copy_into(array_of(part), array_of(message_).narrow(0, first, part.numel()));
      first += part.numel();
    }
  }

 private:
  std::vector<Tensor> parts_;
  Tensor message_;
  dist::Work work_;
};

/// The rest of the step follows from the answer, so a replay checks that it is still the same.
std::vector<int32_t> read_use(const Tensor& flags) {
  std::vector<int32_t> used;
  {
    const graphs::Pause checked_instead;
    used = flags.to_vector<int32_t>();
  }
  const auto check = [used](const Array& now) {
    if (wrap(now).to_vector<int32_t>() == used) return;
    fail("graph: another rank now uses other parameters than when this rank recorded its step; run the step eagerly");
  };
  graphs::add_host_step(
      op::HostCheck{.name = "the check of unused parameters", .check = check, .values = array_of(flags)});
  return used;
}

}  // namespace

std::unique_ptr<Reducer> Reducer::create(FlatModel& flat, bool overlaps) {
  std::unique_ptr<Reducer> reducer;
  if (flat.shards_gradients) {
    reducer = std::make_unique<ShardedReducer>(flat, overlaps);
  } else {
    reducer = std::make_unique<ReplicatedReducer>(flat, overlaps);
  }
  reducer->install_sinks();
  return reducer;
}

void Reducer::install_sinks() {
  std::unordered_map<const Bucket*, Gradients*> by_bucket;
  for (const Bucket& bucket : flat_.buckets) {
    if (!bucket.kind.trainable) continue;
    const Array earlier = flat_.shards_gradients ? bucket.grad_shard : Array();
    order_.push_back(by_bucket[&bucket] = &gradients_.emplace_back(Gradients{.bucket = &bucket, .earlier = earlier}));
  }
  std::ranges::reverse(order_);
  for (const FlatParameter& parameter : flat_.parameters) {
    Gradients* gradients = by_bucket[parameter.bucket];
    const std::shared_ptr<BucketSink> sink = make_sink(parameter, gradients);
    if (gradients != nullptr) gradients->sinks.push_back(sink);
    replace_sink(parameter.impl(), sink);
  }
}

void Reducer::follow(const std::vector<Unit*>& units) {
  std::unordered_map<const Unit*, size_t> place;  // 0 for buckets that span the model, which complete last.
  for (const Unit* unit : units) {
    if (!unit->spans_pass()) place.emplace(unit, place.size() + 1);
  }
  std::stable_sort(order_.begin(), order_.end(), [&](const Gradients* a, const Gradients* b) {
    return place[a->bucket->kind.unit] > place[b->bucket->kind.unit];
  });
}

void Reducer::declare(graphs::HostState& host) {
  host.updates(unfinished_);
  for (Gradients& gradients : gradients_) {
    host.updates(gradients.state);
    host.uses(gradients.bucket->grads);
    host.uses(gradients.earlier);
    for (const auto& sink : gradients.sinks) sink->declare_with_bucket(host);
  }
}

// A backward pass

void Reducer::begin_pass(int chunk, bool is_last) {
  drain();
  queue_.clear();
  chunk_ = chunk;
  unfinished_ = true;
  for (Gradients* gradients : order_) {
    if (!gradients->bucket->serves(chunk)) continue;
    open(*gradients);
    const Array earlier = earlier_of(*gradients);
    for (const auto& sink : gradients->sinks) sink->match_scale_of_pass(earlier);
    // A bucket that several of this stage's chunks use gets its last contribution from the first of them.
    const Bucket& bucket = *gradients->bucket;
    if (scatters_in_pass(is_last && (bucket.is_tied || chunk == bucket.kind.chunks.front())))
      queue_.push_back(gradients);
  }
}

void Reducer::open(Gradients& gradients) {
  const Bucket& bucket = *gradients.bucket;
  Gradients::State& state = gradients.state;
  if (std::ranges::none_of(gradients.sinks, &BucketSink::is_open)) {
    state.has_earlier = false;
  } else if (state.phase != Phase::accumulating) {
    if (state.phase == Phase::finished) {
      // The user may have clipped or unscaled the copy on the host.
      if (bucket.offloaded_grad.defined()) copy_into(bucket.grad_shard, bucket.offloaded_grad);
      keep_sums_once(bucket);
    }
    keep_scattered(gradients);
  }
  const Array earlier = earlier_of(gradients);
  for (const auto& sink : gradients.sinks) sink->open(earlier);
  state.phase = Phase::accumulating;
  gradients.awaited = 0;
  gradients.expected = false;
}

void Reducer::expect(const FlatParameter& parameter, Gradients* gradients) const {
  if (gradients == nullptr)
    fail("backward: '{}' was frozen when the model was distributed; unfreeze it before parallelize", parameter.name());
  if (!gradients->bucket->serves(chunk_))
    fail("backward: '{}' is used by a segment that does not list it; add it there", parameter.name());
  ++gradients->awaited;
  gradients->expected = true;
}

void Reducer::complete(Gradients& gradients) {
  --gradients.awaited;
  advance();
}

/// A rank that skips a unit is done with it at once, but reduces it where the others do: after its all-gather.
bool Reducer::is_due(const Gradients& gradients) const {
  if (gradients.awaited > 0) return false;
  if (const Unit* unit = gradients.bucket->kind.unit; unit != nullptr && !unit->spans_pass()) return !unit->is_ahead;
  return has_reached_every_unit(flat_);
}

void Reducer::advance() {
  for (; !queue_.empty() && is_due(*queue_.front()); queue_.pop_front()) start(*queue_.front());
}

void Reducer::end_pass() {
  for (; !queue_.empty(); queue_.pop_front()) start(*queue_.front());
}

void Reducer::start(Gradients& gradients) {
  scatter(gradients);
  gradients.state.phase = Phase::scattered;
}

void Reducer::post(const Bucket& bucket, const Array& shard, Array addend) {
  const dist::ProcessGroup& group = bucket.groups().scatter;
  if (bucket.groups().shard_count > 1) {
    in_flight_.push_back(
        {&bucket, group.reduce_scatter(wrap(shard), wrap(bucket.grads), ReduceOp::avg), shard, std::move(addend)});
    return;
  }
  if (shard.storage() != bucket.grads.storage()) copy_into(shard, bucket.grads);
  in_flight_.push_back({&bucket, group.all_reduce(wrap(shard), ReduceOp::avg), shard, std::move(addend)});
}

void Reducer::retire_oldest() {
  InFlight oldest = std::move(in_flight_.front());
  in_flight_.pop_front();
  oldest.work.wait();
  if (const int losses = oldest.bucket->groups().losses_per_gradient; losses > 1)
    map_into(oldest.result, Fn::div, {oldest.result, losses});
  const Array& shard = oldest.bucket->grad_shard;
  if (oldest.addend.defined()) map_into(shard, Fn::add, {shard, oldest.addend});
}

void Reducer::drain() {
  while (!in_flight_.empty()) retire_oldest();
}

// After the last pass

void Reducer::finish() {
  if (!std::exchange(unfinished_, false)) return;
  for (Gradients* gradients : order_) {
    // No pass has reached the bucket on this rank, or some of it has been cleared since.
    if (gradients->state.phase == Phase::finished || !std::ranges::all_of(gradients->sinks, &BucketSink::is_open)) {
      drain();
      open(*gradients);
    }
    if (gradients->state.phase == Phase::accumulating) start(*gradients);
  }
  drain();
  run_reductions();

  std::vector<std::pair<Array, Array>> downloads;
  for (Gradients& gradients : gradients_) {
    gradients.state.phase = Phase::finished;
    const Bucket& bucket = *gradients.bucket;
    if (!bucket.offloaded_grad.defined()) continue;
    if (bucket.grad_shard.device().is_cuda()) {
      downloads.emplace_back(bucket.offloaded_grad, bucket.grad_shard);
    } else {
      copy_into(bucket.offloaded_grad, bucket.grad_shard);
    }
  }
  download_all(downloads);
  agree_on_use(flat_.groups);
  if (flat_.expert_groups) agree_on_use(*flat_.expert_groups);
}

/// Each round runs the next reduction of every bucket. They start in the model's order, which all stages share.
void Reducer::run_reductions() const {
  const DetectAnomalyGuard may_have_overflowed(false);
  for (size_t round = 0;; ++round) {
    std::vector<RunningReduction> running;
    for (const Gradients& gradients : gradients_) {
      const Bucket& bucket = *gradients.bucket;
      if (round < bucket.reductions.size()) running.emplace_back(bucket, bucket.reductions[round]);
    }
    if (running.empty()) return;
    for (RunningReduction& reduction : running) reduction.wait();
  }
}

/// Clears the gradients of the parameters that no peer used. Only a rank that left one unused waits for the answer.
void Reducer::agree_on_use(const ShardGroups& groups) const {
  std::vector<Gradients*> buckets = order_;
  std::erase_if(buckets, [&](const Gradients* gradients) { return gradients->bucket->kind.groups != &groups; });
  std::vector<int32_t> used;
  bool must_ask = false;
  for (const Gradients* gradients : buckets) {
    const Bucket& bucket = *gradients->bucket;
    for (size_t index = 0; index < bucket.parameters.size(); ++index) {
      used.push_back(gradients->sinks[index]->is_used() || bucket.is_tied ? 1 : 0);
      must_ask |= used.back() == 0 && bucket.parameters[index]->impl().requires_grad;
    }
  }
  const dist::ProcessGroup& peers = groups.peers;
  if (peers.size() > 1) {
    const Tensor anywhere = from_vector(used).to(peers.device());
    peers.all_reduce(anywhere, ReduceOp::max);
    if (must_ask && !peers.device().is_meta()) used = read_use(anywhere);
  }
  auto answer = used.begin();
  for (const Gradients* gradients : buckets) {
    for (const auto& sink : gradients->sinks) sink->decide(*answer++ != 0);
  }
}

}  // namespace tessera::detail
