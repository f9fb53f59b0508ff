#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "core/graph/recording.h"
#include "distributed/sharding/flat_model.h"

namespace tessera::detail {

/// Averages gradients over the data ranks, bucket by bucket, in one order on every rank. A rank that did not use a
/// parameter adds zeros, and a parameter that no rank used ends with no gradient.
///
/// More gradient may follow a finished reduction, and each contribution is still divided exactly once: reopening a
/// bucket turns what it holds back into a share that the next reduction restores.
class Reducer {
 public:
  Reducer(FlatModel& flat, bool overlaps);

  /// Puts the buckets of sharded weights in the order that backward completes them, given forward's order of units.
  void follow(const std::vector<Unit*>& units);

  /// Called inside the backward pass. Unless `reduces`, gradients that are not sharded only accumulate.
  void begin_pass(int chunk, bool reduces);
  void expect(const Member& member);
  void provide_buffer(const Member& member);
  void complete(Member& member);
  /// Starts the reductions that are next in order and wait for nothing.
  void advance();
  void end_pass();

  /// Makes `finish` communicate even if no backward pass reaches this rank.
  void mark_unfinished() { unfinished_ = true; }
  void finish();
  /// Waits for the reductions in flight.
  void drain();

  // For recorded steps: see graphs::HostState.
  void describe(graphs::Fingerprint& now) const;
  std::function<void()> keep();

 private:
  enum class Phase : uint8_t {
    local,     ///< Holds gradient that no reduction has seen.
    averaged,  ///< Over the scatter group.
    finished,
  };

  struct Progress {
    Phase phase = Phase::finished;
    int awaited = 0;        ///< Members that the running pass has not finished with.
    bool expected = false;  ///< The running pass reaches some member.
    bool empty = false;     ///< A shard of sharded gradients holds nothing, so the next reduction overwrites it.
  };

  struct Reduction {
    Bucket* bucket;
    dist::Work work;
    Array addend;  ///< Where the result arrives, if it is to be added to the shard.
  };

  void open(Bucket& bucket);
  void undo_sums(const Bucket& bucket) const;
  void match_scales(const Bucket& bucket) const;
  bool is_due(const Bucket& bucket) const;
  bool may_wait() const;
  void acquire_buffer(const Bucket& bucket);
  void start(Bucket& bucket);
  void retire_oldest();
  void sum_partial_gradients() const;
  void settle_use();

  FlatModel& flat_;
  bool overlaps_;
  std::vector<Bucket*> order_;
  std::unordered_map<const Bucket*, Progress> progress_;
  std::deque<Bucket*> queue_;  ///< What the running pass has yet to reduce.
  std::deque<Reduction> in_flight_;
  int chunk_ = 0;
  bool unfinished_ = false;
};

}  // namespace tessera::detail
