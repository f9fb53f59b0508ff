#include "distributed/sharding/reducer.h"

#include <algorithm>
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

namespace tessera::detail {
namespace {

using dist::ReduceOp;

void multiply(const Array& values, double factor) {
  if (factor != 1) map_into(values, Fn::mul, {values, factor});
}

bool has_reached_every_unit(const FlatModel& flat) {
  return std::none_of(flat.units.begin(), flat.units.end(), [](const Unit& unit) { return unit.is_ahead; });
}

/// The rest of the step follows from the answer, so a replay checks that it is still the same.
std::vector<int32_t> read_use(const Tensor& flags) {
  std::vector<int32_t> used;
  {
    const graphs::Pause checked_instead;
    used = flags.to_vector<int32_t>();
  }
  graphs::add_host_step("the check of unused parameters", {array_of(flags)}, {}, [used](const Launch& work) {
    if (wrap(work.inputs[0]).to_vector<int32_t>() == used) return;
    fail("graph: another rank now uses other parameters than when this rank recorded its step; run the step eagerly");
  });
  return used;
}

}  // namespace

Reducer::Reducer(FlatModel& flat, bool overlaps) : flat_(flat), overlaps_(overlaps) {
  for (Bucket& bucket : flat.buckets) {
    if (bucket.kind.trainable) order_.push_back(&bucket);
  }
  std::reverse(order_.begin(), order_.end());
}

void Reducer::follow(const std::vector<Unit*>& units) {
  std::unordered_map<const Unit*, size_t> place;  // 0 for buckets that span the model, which complete last.
  for (const Unit* unit : units) {
    if (!unit->spans_pass()) place.emplace(unit, place.size() + 1);
  }
  std::stable_sort(order_.begin(), order_.end(),
                   [&](const Bucket* a, const Bucket* b) { return place[a->kind.unit] > place[b->kind.unit]; });
}

void Reducer::begin_pass(int chunk, bool reduces) {
  drain();
  queue_.clear();
  chunk_ = chunk;
  unfinished_ = true;
  for (Bucket* bucket : order_) {
    if (!bucket->serves(chunk)) continue;
    open(*bucket);
    match_scales(*bucket);
    if (flat_.shards_gradients || (reduces && overlaps_)) queue_.push_back(bucket);
  }
}

void Reducer::open(Bucket& bucket) {
  Progress& progress = progress_[&bucket];
  const auto& members = bucket.members;
  const bool holds_gradient =
      std::any_of(members.begin(), members.end(), [](const Member* member) { return member->shard().has_grad; });
  if (holds_gradient && progress.phase == Phase::finished) undo_sums(bucket);
  if (holds_gradient && progress.phase != Phase::local && !flat_.shards_gradients && flat_.shard_count > 1) {
    // Only the owned range is reduced, and the other ranks of the group will add nothing to it.
    const int64_t shard_end = bucket.shard_begin + bucket.shard_size;
    fill(bucket.grads.narrow(0, 0, bucket.shard_begin), 0);
    fill(bucket.grads.narrow(0, shard_end, bucket.size - shard_end), 0);
    multiply(bucket.grad_shard, flat_.shard_count);
  }

  for (Member* member : members) {
    if (std::exchange(member->shard().has_grad, true)) continue;
    member->used = false;
    if (holds_gradient && flat_.shards_gradients) fill(member->in_shard(bucket.grad_shard), 0);
  }
  progress = {.phase = Phase::local, .empty = progress.empty || !holds_gradient};
}

void Reducer::undo_sums(const Bucket& bucket) const {
  if (bucket.offloaded_grad.defined()) copy_into(bucket.grad_shard, bucket.offloaded_grad);
  for (const Member* member : bucket.members) {
    const int addends = (bucket.tie ? bucket.tie->size() : 1) *
                        (member->layout.along[Axis::tensor] == Distribution::partial ? flat_.groups.tensor.size() : 1);
    multiply(member->in_shard(bucket.grad_shard), 1.0 / addends);
  }
}

/// Every rank must hold a parameter's gradient at one scale, also a rank that does not use it.
void Reducer::match_scales(const Bucket& bucket) const {
  for (const Member* member : bucket.members) {
    LeafState& leaf = member->leaf();
    const Array scale = scale_in_this_pass(member->impl());
    const bool holds_gradient = flat_.shards_gradients ? !progress_.at(&bucket).empty : leaf.has_grad;
    if (holds_gradient && !is_same_scale(leaf.grad_scale, scale)) {
      const Array held = flat_.shards_gradients ? member->in_shard(bucket.grad_shard) : leaf.grad;
      copy_into(held, rescale(held, leaf.grad_scale, scale, held.dtype()));
    }
    leaf.grad_scale = scale;
  }
}

void Reducer::expect(const Member& member) {
  if (!member.bucket->kind.trainable) {
    fail("backward: '{}' was frozen when the model was spread over ranks; unfreeze it before parallelize",
         path_of(member.leaf().scope.get()));
  }
  if (!member.bucket->serves(chunk_)) {
    fail("backward: '{}' is used by a segment that does not list it; add it there", path_of(member.leaf().scope.get()));
  }
  ++progress_[member.bucket].awaited;
  progress_[member.bucket].expected = true;
}

void Reducer::provide_buffer(const Member& member) { acquire_buffer(*member.bucket); }

void Reducer::acquire_buffer(const Bucket& bucket) {
  if (bucket.grads.storage()->is_resident()) return;
  // One reduction overlaps with the work that fills the next bucket; older ones give their memory back.
  while (in_flight_.size() > 1 && may_wait()) retire_oldest();
  bucket.grads.storage()->acquire();
}

void Reducer::complete(Member& member) {
  member.used |= member.leaf().has_grad;
  --progress_[member.bucket].awaited;
  advance();
}

/// A rank that skips a unit is done with it at once, but reduces it where the others do: after its gather.
bool Reducer::is_due(const Bucket& bucket) const {
  if (progress_.at(&bucket).awaited > 0) return false;
  if (const Unit* unit = bucket.kind.unit; unit != nullptr && !unit->spans_pass()) return !unit->is_ahead;
  return has_reached_every_unit(flat_);
}

/// A rank that skips a unit cannot know which weights the others need before they can reduce, as when they recompute
/// several units at once. So it waits for no reduction until it has started every gather.
bool Reducer::may_wait() const {
  const auto is_skipped = [this](const Bucket* bucket) {
    const Unit* unit = bucket->kind.unit;
    return unit != nullptr && !unit->spans_pass() && bucket->serves(chunk_) && !progress_.at(bucket).expected &&
           std::any_of(bucket->members.begin(), bucket->members.end(),
                       [](const Member* member) { return member->impl().requires_grad; });
  };
  return has_reached_every_unit(flat_) || std::none_of(order_.begin(), order_.end(), is_skipped);
}

void Reducer::advance() {
  for (; !queue_.empty() && is_due(*queue_.front()); queue_.pop_front()) start(*queue_.front());
}

void Reducer::end_pass() {
  for (; !queue_.empty(); queue_.pop_front()) start(*queue_.front());
}

void Reducer::start(Bucket& bucket) {
  Progress& progress = progress_[&bucket];
  acquire_buffer(bucket);
  for (const Member* member : bucket.members) {
    LeafState& leaf = member->leaf();
    if (!leaf.has_grad) fill(leaf.grad, 0);
    leaf.has_grad = !flat_.shards_gradients;
  }

  const dist::ProcessGroup& group = flat_.groups.scatter;
  Reduction reduction{.bucket = &bucket};
  if (flat_.shards_gradients && !progress.empty) reduction.addend = Array::empty_like(bucket.grad_shard);
  const Array& result = reduction.addend.defined() ? reduction.addend : bucket.grad_shard;
  if (flat_.shard_count > 1) {
    reduction.work = group.reduce_scatter(wrap(result), wrap(bucket.grads), ReduceOp::avg);
  } else {
    if (flat_.shards_gradients) copy_into(result, bucket.grads);
    reduction.work = group.all_reduce(wrap(result), ReduceOp::avg);
  }
  in_flight_.push_back(std::move(reduction));
  progress = {.phase = Phase::averaged, .expected = progress.expected};
  if (!overlaps_ && flat_.shards_gradients && may_wait()) drain();
}

void Reducer::retire_oldest() {
  Reduction reduction = std::move(in_flight_.front());
  in_flight_.pop_front();
  reduction.work.wait();
  const Bucket& bucket = *reduction.bucket;
  if (flat_.shards_gradients) bucket.grads.storage()->release();
  if (reduction.addend.defined()) map_into(bucket.grad_shard, Fn::add, {bucket.grad_shard, reduction.addend});
}

void Reducer::drain() {
  while (!in_flight_.empty()) retire_oldest();
}

void Reducer::describe(graphs::Fingerprint& now) const {
  now.add(unfinished_);
  for (const Bucket* bucket : order_) {
    const auto found = progress_.find(bucket);
    const Progress progress = found == progress_.end() ? Progress() : found->second;
    now.add(progress.phase, progress.empty);
    for (const Member* member : bucket->members) now.add(member->used);
  }
}

std::function<void()> Reducer::keep() {
  std::vector<std::pair<Member*, bool>> used;
  for (const Bucket* bucket : order_) {
    for (Member* member : bucket->members) used.emplace_back(member, member->used);
  }
  return [this, used, progress = progress_, unfinished = unfinished_] {
    for (const auto& [member, is_used] : used) member->used = is_used;
    progress_ = progress;
    unfinished_ = unfinished;
  };
}

void Reducer::finish() {
  if (!std::exchange(unfinished_, false)) return;
  for (Bucket* bucket : order_) {
    const auto& members = bucket->members;
    const bool cleared =
        std::any_of(members.begin(), members.end(), [](const Member* member) { return !member->shard().has_grad; });
    if (cleared || progress_[bucket].phase == Phase::finished) {
      drain();
      open(*bucket);
    }
    if (progress_[bucket].phase == Phase::local) start(*bucket);
  }
  drain();

  std::vector<dist::Work> among_replicas;
  among_replicas.reserve(order_.size());
  for (const Bucket* bucket : order_)
    among_replicas.push_back(flat_.groups.replicas.all_reduce(wrap(bucket->grad_shard), ReduceOp::avg));
  for (dist::Work& work : among_replicas) work.wait();
  sum_partial_gradients();
  std::vector<std::pair<Array, Array>> downloads;
  // In the model's order, which all stages share.
  for (const Bucket& bucket : flat_.buckets) {
    if (!bucket.kind.trainable) continue;
    if (bucket.tie) bucket.tie->all_reduce(wrap(bucket.grad_shard));
    if (bucket.offloaded_grad.defined() && bucket.grad_shard.device().is_cuda()) {
      downloads.emplace_back(bucket.offloaded_grad, bucket.grad_shard);
    } else if (bucket.offloaded_grad.defined()) {
      copy_into(bucket.offloaded_grad, bucket.grad_shard);
    }
    progress_[&bucket].phase = Phase::finished;
  }
  download_all(downloads);
  settle_use();
}

/// These are small, so each bucket's travel together.
void Reducer::sum_partial_gradients() const {
  for (const Bucket* bucket : order_) {
    std::vector<Tensor> parts;
    std::vector<int64_t> sizes;
    for (const Member* member : bucket->members) {
      if (member->layout.along[Axis::tensor] != Distribution::partial) continue;
      parts.push_back(wrap(member->in_shard(bucket->grad_shard)));
      sizes.push_back(parts.back().numel());
    }
    if (parts.empty()) continue;
    const DetectAnomalyGuard may_have_overflowed(false);
    const Tensor packed = cat(parts);
    flat_.groups.tensor.all_reduce(packed);
    const std::vector<Tensor> sums = packed.split_with_sizes(sizes);
    for (size_t index = 0; index < parts.size(); ++index) parts[index].copy_(sums[index]);
  }
}

/// Only a rank that left a parameter unused has to wait for the answer.
void Reducer::settle_use() {
  std::vector<Member*> members;
  std::vector<int32_t> used;
  bool must_ask = false;
  for (const Bucket* bucket : order_) {
    for (Member* member : bucket->members) {
      members.push_back(member);
      used.push_back(member->used || bucket->tie ? 1 : 0);
      must_ask |= used.back() == 0 && member->impl().requires_grad;
    }
  }
  const dist::ProcessGroup& group = flat_.groups.data;
  if (group.size() > 1) {
    const Tensor anywhere = from_vector(used).to(group.device());
    group.all_reduce(anywhere, ReduceOp::max);
    if (must_ask && !group.device().is_meta()) used = read_use(anywhere);
  }
  for (size_t index = 0; index < members.size(); ++index) {
    members[index]->used = used[index] != 0;
    if (used[index] == 0) clear_gradient(members[index]->leaf());
  }
}

}  // namespace tessera::detail
