#include "distributed/sharding/gatherer.h"

#include <algorithm>
#include <sstream>
#include <utility>

#include "autograd/parameter/leaf.h"
#include "core/array/array_ops.h"
#include "core/array/storage.h"
#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

/// Lets the gatherer itself use a bucket's values without borrowing their unit.
class OwnAccess {
 public:
  explicit OwnAccess(const Bucket& bucket)
      : storage_(*bucket.values.storage()), supplier_(storage_.set_supplier(nullptr)) {}
  ~OwnAccess() { storage_.set_supplier(supplier_); }
  OwnAccess(const OwnAccess&) = delete;
  OwnAccess& operator=(const OwnAccess&) = delete;

 private:
  Storage& storage_;
  const Storage::Supplier* supplier_;
};

void start_gather(Bucket& bucket) {
  bucket.set_awaited(true);
  const OwnAccess access(bucket);
  Storage& storage = *bucket.values.storage();
  bucket.values_version = storage.version();
  storage.acquire();
  bucket.gathering = bucket.groups().gather.all_gather(wrap(bucket.values), wrap(bucket.value_shard));
  storage.restore_version(bucket.values_version);
}

/// A backend that stages its buffers writes the values only now.
void finish_gather(Bucket& bucket) {
  if (!bucket.gathering) return;
  const OwnAccess access(bucket);
  std::exchange(bucket.gathering, std::nullopt)->wait();
  bucket.values.storage()->restore_version(bucket.values_version);
}

void await(Bucket& bucket) {
  finish_gather(bucket);
  bucket.set_awaited(false);
}

bool has_edits(const Bucket& bucket) {
  const Storage& storage = *bucket.values.storage();
  return storage.is_resident() && bucket.values_version != storage.version();
}

void keep_edits(Bucket& bucket) {
  finish_gather(bucket);
  if (!has_edits(bucket)) return;
  const OwnAccess access(bucket);
  bucket.values_version = bucket.values.storage()->version();
  if (bucket.kind.unit != nullptr) {
    copy_into(bucket.value_shard, bucket.values.narrow(0, bucket.shard_begin, bucket.shard_size));
  }
  if (bucket.has_separate_master()) absorb_edits(bucket.master, bucket.value_shard);
}

void release(Unit& unit) {
  if (!std::exchange(unit.resident, false)) return;
  for (Bucket* bucket : unit.buckets) {
    keep_edits(*bucket);
    bucket->values.storage()->release();
    bucket->set_awaited(true);
  }
}

bool holds(const std::vector<Unit*>& units, const Unit& unit) {
  return std::find(units.begin(), units.end(), &unit) != units.end();
}

void release_unless_borrowed(Unit& unit) {
  if (!unit.borrowed) release(unit);
}

}  // namespace

Gatherer::Gatherer(FlatModel& flat, bool overlaps) : flat_(flat), overlaps_(overlaps) {
  for (Unit& unit : flat.units) order_.push_back(&unit);
  for (const Bucket& bucket : flat.buckets) bucket.set_awaited(true);
}

void Gatherer::publish(bool rounds) {
  for (Unit& unit : flat_.units) release(unit);
  for (Bucket& bucket : flat_.buckets) {
    if (!rounds && !bucket.kind.trainable) continue;
    if (bucket.has_separate_master() && (rounds || bucket.offloaded_grad.defined()))
      copy_into(bucket.value_shard, bucket.master);
    // Graphs made before now have saved other weights.
    bucket.values.storage()->bump_version();
    if (bucket.kind.unit == nullptr) start_gather(bucket);
  }
  if (overlaps_ && !rounds) return;
  for (Bucket& bucket : flat_.buckets) {
    if (bucket.kind.unit == nullptr) await(bucket);
  }
}

void Gatherer::absorb_edits() { std::for_each(flat_.buckets.begin(), flat_.buckets.end(), keep_edits); }

void Gatherer::declare(graphs::HostState& host) {
  for (Unit& unit : flat_.units) {
    host.reads([&unit] { return std::pair(unit.resident, unit.is_unplaced); });
    host.updates(unit.borrowed);
  }
  for (Bucket& bucket : flat_.buckets) {
    host.updates([&bucket] { return has_edits(bucket); },
                 [&bucket](bool is_edited) {
                   if (!is_edited) bucket.values_version = bucket.values.storage()->version();
                 });
    host.uses(bucket.values);
  }
}

void Gatherer::settle() {
  // A replay gathers into memory of its own, so no unit can stay whole from one side of the step to the other.
  for (Unit& unit : flat_.units) {
    if (unit.borrowed && !pass_.is_running) release(unit);
  }
  for (Bucket& bucket : flat_.buckets) {
    if (bucket.gathering) bucket.kind.unit == nullptr ? await(bucket) : finish_gather(bucket);
  }
}

void Gatherer::wait_for_value(const FlatParameter& parameter) {
  if (parameter.bucket == nullptr && parameter.layout.expert_rank) {
    fail("parallelize: '{}' belongs to an expert that other ranks hold; read it with Parallel::full_parameter",
         parameter.name());
  }
  if (parameter.bucket == nullptr) {
    fail(
        "parallelize: '{}' belongs to another pipeline stage; list it in the segment that uses it, run the model with "
        "Parallel::forward_backward or evaluate, and read it with full_parameter",
        parameter.name());
  }
  if (parameter.bucket->kind.unit == nullptr) await(*parameter.bucket);
}

void Gatherer::require_readable(const FlatParameter& parameter) const {
  if (pass_.is_running || parameter.bucket == nullptr || parameter.bucket->kind.unit == nullptr) return;
  fail(
      "parallelize: '{}' is sharded, and whole only while the model or an operation uses it; read it with "
      "Parallel::full_parameter, and set it with load_state_dict",
      parameter.name());
}

void Gatherer::borrow(Unit& unit) {
  unit.borrowed = true;
  acquire(unit);
}

void Gatherer::begin_forward(int chunk) {
  begin_pass(chunk, {.learnt_chunk = learnt_chunks_.contains(chunk) ? std::nullopt : std::optional(chunk),
                     .sequence = order_});
}

void Gatherer::begin_backward(int chunk, std::function<void()> between_units) {
  begin_pass(chunk, {.between_units = std::move(between_units), .sequence = {order_.rbegin(), order_.rend()}});
}

void Gatherer::begin_pass(int chunk, Pass pass) {
  pass_ = std::move(pass);
  pass_.is_running = true;
  for (Unit* unit : order_) {
    release_unless_borrowed(*unit);  // In case the last pass threw.
    unit->open_calls = 0;
    unit->is_ahead = unit->buckets[0]->serves(chunk);
  }
  std::vector<Unit*>& sequence = pass_.sequence;
  std::erase_if(sequence, [](const Unit* unit) { return !unit->is_ahead; });
  if (sequence.size() < 2) pass_.learnt_chunk.reset();
  std::stable_partition(sequence.begin(), sequence.end(), [](const Unit* unit) { return unit->spans_pass(); });
  const auto outside_units =
      std::stable_partition(sequence.begin(), sequence.end(), [](const Unit* unit) { return unit->module == nullptr; });
  std::for_each(sequence.begin(), outside_units, [this](Unit* unit) { enter(*unit); });
}

void Gatherer::end_pass() {
  for (Unit* unit : order_) {
    if (!unit->is_ahead) release_unless_borrowed(*unit);
  }
  while (pass_.reached < pass_.sequence.size()) {
    reach_next();
    release_unless_borrowed(*pass_.sequence[pass_.reached - 1]);
  }
  if (const Pass ended = std::exchange(pass_, {}); ended.learnt_chunk) {
    learnt_chunks_.insert(*ended.learnt_chunk);
    learn_order(ended);
  }
}

void Gatherer::enter(Unit& unit) {
  ++unit.open_calls;
  acquire(unit);
}

void Gatherer::leave(Unit& unit) {
  if (--unit.open_calls > 0 || unit.borrowed) return;
  release_idle();
  pass_.idle = &unit;
  for (const Bucket* bucket : unit.buckets) bucket->set_awaited(true);
  if (!pass_.is_running) release_idle();
}

void Gatherer::release_idle() {
  if (Unit* idle = std::exchange(pass_.idle, nullptr)) release(*idle);
}

void Gatherer::acquire(Unit& unit) {
  if (pass_.learnt_chunk && holds(pass_.sequence, unit) && !holds(pass_.first_uses, unit))
    pass_.first_uses.push_back(&unit);
  if (pass_.idle == &unit) pass_.idle = nullptr;
  release_idle();
  // Units that are passed over stay whole, in case they come later.
  while (unit.is_ahead) reach_next();
  if (!unit.resident) {
    // No pass is running, or it has already released the unit, so only the ranks that need it gather it.
    require_all_ranks_at(unit);
    start(unit);
  }
  for (Bucket* bucket : unit.buckets) await(*bucket);
}

void Gatherer::reach_next() {
  if (pass_.between_units) pass_.between_units();
  pass_.sequence[pass_.reached++]->is_ahead = false;
  const size_t needed = std::min(pass_.reached + (overlaps_ ? 1 : 0), pass_.sequence.size());
  for (; pass_.started < needed; ++pass_.started) start(*pass_.sequence[pass_.started]);
}

void Gatherer::start(Unit& unit) {
  for (Bucket* bucket : unit.buckets) {
    if (unit.resident) {
      // The other ranks may not have it.
      bucket->groups().gather.all_gather(wrap(Array::empty_like(bucket->values)), wrap(bucket->value_shard));
    } else {
      start_gather(*bucket);
    }
  }
  unit.resident = true;
}

/// Units are often of one size, so a gather that only some ranks make could pair up with that of another unit, and mix
/// their weights. A call whose size names the unit turns that into a mismatched collective.
void Gatherer::require_all_ranks_at(const Unit& unit) const {
  const dist::ProcessGroup& group = flat_.groups.gather;
  const auto place = std::ranges::find_if(flat_.units, [&](const Unit& each) { return &each == &unit; });
  if (group.size() > 1) {
    group.all_reduce(wrap(full_array({place - flat_.units.begin() + 1}, 0, DType::u8, group.device())));
  }
}

/// Follows the rank that ran the most units. Orders from several ranks need not combine into one that the model has.
void Gatherer::learn_order(const Pass& pass) {
  std::string mine;
  for (const Unit* unit : pass.first_uses) {
    mine += text("{} ", std::find(pass.sequence.begin(), pass.sequence.end(), unit) - pass.sequence.begin());
  }
  const std::vector<std::string> all = flat_.groups.peers.all_gather_bytes(mine);
  const auto length = [](const std::string& places) { return std::count(places.begin(), places.end(), ' '); };
  std::istringstream longest(*std::max_element(
      all.begin(), all.end(), [&](const std::string& a, const std::string& b) { return length(a) < length(b); }));

  for (Unit* unit : pass.sequence) unit->is_unplaced = true;
  for (size_t place = 0; longest >> place;) {
    Unit* unit = pass.sequence[place];
    unit->is_unplaced = false;
    std::erase(order_, unit);
    order_.push_back(unit);
  }
}

}  // namespace tessera::detail
