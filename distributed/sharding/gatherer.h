#pragma once

#include <functional>
#include <set>
#include <vector>

#include "core/graph/host_state.h"
#include "distributed/sharding/buckets.h"

namespace tessera::detail {

/// All-gathers the values that the model computes with from the owned weights. Weights that stay whole are gathered
/// after each update. Sharded weights (ZeRO-3) are gathered unit by unit in each pass, and a unit goes through these
/// states:
///
///     released --start--> gathering --acquire--> in use --leave--> idle --another unit is acquired--> released
///
/// - A pass starts its all-gathers in one order on every rank, also for units that this rank's branches skip.
/// - An operation that uses a unit's weights outside its module borrows the unit, which is then not released until the
///   next update. Outside a pass that starts an all-gather, so every rank must run the operation.
/// - An all-gather keeps the storage's version, because it puts back the values that saved tensors stand for.
/// - In-place edits of gathered weights are copied to the owned weights before the unit is released.
class Gatherer {
 public:
  Gatherer(FlatModel& flat, bool overlaps);

  /// Starts the all-gathers that follow an update. `rounds` also copies masters that no update has rounded into the
  /// values, and covers frozen weights.
  void publish(bool rounds);
  /// This also waits for every all-gather, as those read the owned weights.
  void absorb_edits();

  // See ShardOwner.
  static void wait_for_value(const FlatParameter& parameter);
  void require_readable(const FlatParameter& parameter) const;

  void begin_forward(int chunk);
  /// `between_units` runs before each unit is reached, used or not, so that the collectives which it starts fall at the
  /// same places among the gathers on every rank.
  void begin_backward(int chunk, std::function<void()> between_units);
  void end_pass();
  bool is_in_pass() const { return pass_.is_running; }

  void enter(Unit& unit);
  void leave(Unit& unit);
  /// Makes the unit's weights whole, until someone leaves it or the pass ends.
  void acquire(Unit& unit);

  /// Makes the unit's weights whole until the next update.
  void borrow(Unit& unit);

  void declare(graphs::HostState& host);
  /// Finishes the work in flight, on either side of a recorded step.
  void settle();

  /// The units as forward reaches them. It starts as the model's order, and is corrected after the first pass.
  const std::vector<Unit*>& order() const { return order_; }

 private:
  struct Pass {
    bool is_running = false;
    std::optional<int> learnt_chunk{};  ///< Set if this pass is the one that records its chunk's order.
    std::vector<Unit*> first_uses{};
    std::function<void()> between_units{};
    std::vector<Unit*> sequence{};
    size_t started = 0;
    size_t reached = 0;
    /// The unit that was left last. It stays whole until another is needed, so calling it again costs nothing.
    Unit* idle = nullptr;
  };

  void begin_pass(int chunk, Pass pass);
  void reach_next();
  static void start(Unit& unit);
  void require_all_ranks_at(const Unit& unit) const;
  void release_idle();
  void learn_order(const Pass& pass);

  FlatModel& flat_;
  bool overlaps_;
  std::vector<Unit*> order_;
  std::set<int> learnt_chunks_;
  Pass pass_;
};

}  // namespace tessera::detail
