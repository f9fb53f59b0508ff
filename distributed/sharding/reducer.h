#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "core/graph/host_state.h"
#include "distributed/sharding/buckets.h"

namespace tessera::detail {

class BucketSink;

/// Reduces gradients bucket by bucket, in one order on every rank. A rank that did not use a parameter adds zeros, and
/// a parameter that no rank used ends with no gradient. This class orders the work, and reducer.cpp has the two
/// algorithms: one for replicated buckets (ZeRO 0 and 1) and one for sharded buckets (ZeRO 2 and 3).
///
/// A bucket's gradient goes through three phases:
///
///     accumulating --- reduce-scatter ---> scattered --- Bucket::reductions ---> finished
///
/// A new pass reopens the bucket from any phase. What has been reduced is never multiplied or divided to undo that:
/// - The result of a reduce-scatter stays out of the next one, as `earlier`, and is added to its result.
/// - The result of an averaging all-reduce stays in place, since the average of equal values is that value.
/// - The result of a summing all-reduce stays on the group's first rank, and the others start from zero.
///
/// An expert's gradient is already a sum over its expert group's losses. Its reduce-scatter averages over the replicas,
/// and the result is then divided by the group's size, so it is the average over all gradient peers too.
class Reducer {
 public:
  /// Chooses the algorithm, and gives each parameter its sink.
  static std::unique_ptr<Reducer> create(FlatModel& flat, bool overlaps);
  virtual ~Reducer() = default;

  /// Puts the buckets of sharded weights in the order that backward completes them, given forward's order of units.
  void follow(const std::vector<Unit*>& units);

  /// Call this inside the backward pass. Unless the pass `is_last`, replicated buckets only accumulate.
  void begin_pass(int chunk, bool is_last);
  /// Starts the reductions that are next in order and whose gradients are complete.
  void advance();
  void end_pass();

  /// Makes `finish` communicate even if no backward pass reaches this rank.
  void mark_unfinished() { unfinished_ = true; }
  /// Takes every bucket to the finished phase.
  void finish();
  /// Waits for the reductions in flight.
  void drain();

  void declare(graphs::HostState& host);

  enum class Phase : uint8_t { accumulating, scattered, finished };

  /// The gradients of one trainable bucket.
  struct Gradients {
    /// What lasts from one pass to the next.
    struct State {
      Phase phase = Phase::finished;
      bool has_earlier = false;  ///< `earlier` holds the result of a reduce-scatter.

      friend bool operator==(const State&, const State&) = default;
    };

    const Bucket* bucket;
    std::vector<std::shared_ptr<BucketSink>> sinks{};
    Array earlier{};  ///< Of the shard's size.
    State state{};
    int awaited = 0;        ///< How many of the sinks the running pass has yet to complete.
    bool expected = false;  ///< The running pass reaches some parameter.
  };

  // The sinks call these.
  void expect(const FlatParameter& parameter, Gradients* gradients) const;
  void complete(Gradients& gradients);

 protected:
  struct InFlight {
    const Bucket* bucket;
    dist::Work work;
    Array result;
    Array addend;  ///< If defined, it is added to the shard once the work is done.
  };

  Reducer(FlatModel& flat, bool overlaps) : flat_(flat), overlaps_(overlaps) {}

  virtual std::shared_ptr<BucketSink> make_sink(const FlatParameter& parameter, Gradients* gradients) = 0;
  /// Whether a pass starts its reduce-scatters while it runs.
  virtual bool scatters_in_pass(bool is_last) const = 0;
  /// Makes room for new contributions in a bucket that holds the result of a reduce-scatter.
  virtual void keep_scattered(Gradients& gradients) = 0;
  /// Starts the reduce-scatter of an accumulating bucket.
  virtual void scatter(Gradients& gradients) = 0;
  /// Waits for the oldest reduce-scatter in flight.
  virtual void retire_oldest();

  /// Starts to average `bucket.grads` over the scatter group, into `shard`.
  void post(const Bucket& bucket, const Array& shard, Array addend);

  const FlatModel& flat() const { return flat_; }
  bool overlaps() const { return overlaps_; }
  int chunk() const { return chunk_; }
  const std::vector<Gradients*>& order() const { return order_; }
  const std::deque<InFlight>& in_flight() const { return in_flight_; }

 private:
  void install_sinks();
  void open(Gradients& gradients);
  void start(Gradients& gradients);
  bool is_due(const Gradients& gradients) const;
  void run_reductions() const;
  void agree_on_use(const ShardGroups& groups) const;

  FlatModel& flat_;
  bool overlaps_;
  std::deque<Gradients> gradients_;  ///< In the model's order.
  std::vector<Gradients*> order_;    ///< In the order in which backward completes them.
  std::deque<Gradients*> queue_;     ///< What the running pass has yet to reduce.
  std::deque<InFlight> in_flight_;
  int chunk_ = 0;
  bool unfinished_ = false;
};

}  // namespace tessera::detail
