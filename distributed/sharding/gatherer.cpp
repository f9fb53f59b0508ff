#include "distributed/sharding/gatherer.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "autograd/leaf.h"
#include "autograd/ops/creation.h"
#include "core/array_ops.h"
#include "core/fail.h"
#include "core/storage.h"

namespace tessera::detail {
namespace {

void await(Bucket& bucket) {
  bucket.gathering.wait();
  bucket.set_awaited(false);
}

}  // namespace

void Gatherer::publish(bool rounds) {
  for (Unit& unit : flat_.units) release(unit);
  for (Bucket& bucket : flat_.buckets) {
    if (!rounds && !bucket.kind.trainable) continue;
    if (bucket.has_separate_master() && (rounds || bucket.offloaded_grad.defined()))
      copy_into(bucket.value_shard, bucket.master);
    // Graphs made before now have saved other weights.
    bucket.values.storage()->bump_version();
    if (bucket.kind.unit != nullptr) continue;
    bucket.gathering = flat_.groups.gather.all_gather(wrap(bucket.values), wrap(bucket.value_shard));
    bucket.set_awaited(true);
    bucket.values_version = bucket.values.storage()->version();
  }
  if (!overlaps_ || rounds) drain();
}

void Gatherer::drain() {
  for (Bucket& bucket : flat_.buckets) {
    if (bucket.kind.unit == nullptr) await(bucket);
  }
}

void Gatherer::absorb_edits() {
  drain();
  for (Bucket& bucket : flat_.buckets) {
    const uint64_t version = bucket.values.storage()->version();
    if (bucket.kind.unit != nullptr || std::exchange(bucket.values_version, version) == version) continue;
    if (bucket.has_separate_master()) detail::absorb_edits(bucket.master, bucket.value_shard);
  }
}

void Gatherer::provide_value(const Member& member) {
  const auto name = [&] { return path_of(member.leaf().scope.get()); };
  if (member.bucket == nullptr) {
    fail(
        "parallelize: '{}' belongs to another pipeline stage; list it in the segment that uses it, run the model with "
        "Parallel::forward_backward or evaluate, and read it with full_parameter",
        name());
  }
  Unit* unit = member.bucket->kind.unit;
  if (unit == nullptr) {
    await(*member.bucket);
    return;
  }
  if (!in_pass_) {
    fail("parallelize: '{}' is sharded, and whole only while the model runs; read it with Parallel::full_parameter",
         name());
  }
  unit->borrowed = true;
  acquire(*unit);
}

void Gatherer::begin_pass(int chunk, Direction direction) {
  sequence_.clear();
  for (Unit* unit : order_) {
    unit->open_calls = 0;
    if (unit->buckets[0]->serves(chunk)) sequence_.push_back(unit);
  }
  if (direction == Direction::backward) std::reverse(sequence_.begin(), sequence_.end());
  const auto outside_units = std::stable_partition(sequence_.begin(), sequence_.end(),
                                                   [](const Unit* unit) { return unit->module == nullptr; });
  in_pass_ = true;
  learning_ = direction == Direction::forward && sequence_.size() > 1 && !learnt_chunks_.contains(chunk);
  if (learning_) learnt_chunks_.insert(chunk);
  started_ = 0;
  std::for_each(sequence_.begin(), outside_units, [this](Unit* unit) { enter(*unit); });
}

void Gatherer::end_pass() {
  const auto let_go = [](Unit* unit) {
    if (!unit->borrowed) release(*unit);
  };
  std::for_each(order_.begin(), order_.end(), let_go);
  for (; started_ < sequence_.size(); ++started_) {
    start(*sequence_[started_]);
    let_go(sequence_[started_]);
  }
  if (std::exchange(learning_, false)) learn_order();
  sequence_.clear();
  started_ = 0;
  in_pass_ = false;
}

void Gatherer::enter(Unit& unit) {
  ++unit.open_calls;
  acquire(unit);
}

void Gatherer::leave(Unit& unit) {
  if (--unit.open_calls <= 0 && !unit.borrowed) release(unit);
}

void Gatherer::acquire(Unit& unit) {
  if (learning_ && unit.first_use < 0) unit.first_use = uses_++;
  const auto place = static_cast<size_t>(std::find(sequence_.begin(), sequence_.end(), &unit) - sequence_.begin());
  if (place < sequence_.size()) {
    // Units that are passed over stay whole, in case they come later.
    for (; started_ <= place; ++started_) start(*sequence_[started_]);
  }
  if (!unit.resident) start(unit);
  if (overlaps_ && started_ == place + 1 && started_ < sequence_.size()) start(*sequence_[started_++]);
  for (Bucket* bucket : unit.buckets) await(*bucket);
}

void Gatherer::start(Unit& unit) {
  for (Bucket* bucket : unit.buckets) {
    const dist::ProcessGroup& group = flat_.groups.gather;
    if (unit.resident) {
      // The other ranks may not have it.
      group.all_gather(wrap(Array::empty_like(bucket->values)), wrap(bucket->value_shard));
      continue;
    }
    Storage& storage = *bucket->values.storage();
    const uint64_t version = storage.version();
    storage.acquire();
    bucket->gathering = group.all_gather(wrap(bucket->values), wrap(bucket->value_shard));
    storage.restore_version(version);
  }
  unit.resident = true;
}

void Gatherer::release(Unit& unit) {
  if (!std::exchange(unit.resident, false)) return;
  for (Bucket* bucket : unit.buckets) {
    bucket->gathering.wait();
    bucket->values.storage()->release();
    bucket->set_awaited(true);
  }
}

void Gatherer::learn_order() {
  if (!flat_.groups.data.device().is_meta()) {
    std::vector<int32_t> places;
    for (const Unit* unit : order_) places.push_back(unit->first_use);
    const Tensor latest = from_vector(places);
    flat_.groups.data.all_reduce(latest, dist::ReduceOp::max);
    places = latest.to_vector<int32_t>();
    for (size_t index = 0; index < order_.size(); ++index) order_[index]->first_use = places[index];
  }
  const auto place_of = [](const Unit* unit) { return unit->first_use < 0 ? INT_MAX : unit->first_use; };
  std::stable_sort(order_.begin(), order_.end(),
                   [&](const Unit* a, const Unit* b) { return place_of(a) < place_of(b); });
}

}  // namespace tessera::detail
