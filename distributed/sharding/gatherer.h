#pragma once

#include <functional>
#include <set>
#include <vector>

#include "core/graph/recording.h"
#include "distributed/sharding/flat_model.h"

namespace tessera::detail {

/// Brings the values that the model computes with up to date with the owned weights: after each update where weights
/// stay whole, and unit by unit in each pass where they are sharded.
///
/// A pass gathers its units in one order on every rank, including those that this rank's branches skip. Outside a
/// pass a unit is gathered when an operation first uses it, which every rank must then do.
class Gatherer {
 public:
  Gatherer(FlatModel& flat, bool overlaps) : flat_(flat), overlaps_(overlaps) {
    for (Unit& unit : flat.units) order_.push_back(&unit);
  }

  /// `rounds` also copies masters that an update has already rounded into the values, and covers frozen weights.
  void publish(bool rounds);
  /// Also waits for every gather, as they read the owned weights.
  void absorb_edits();
  void provide_value(const Member& member, bool is_for_operation);

  void begin_forward(int chunk);
  /// `between_units` runs before each unit is reached, used or not, so that the collectives which it starts fall at the
  /// same places among the gathers on every rank.
  void begin_backward(int chunk, std::function<void()> between_units);
  void end_pass();

  void enter(Unit& unit);
  void leave(Unit& unit);
  /// Makes the unit's weights whole, until someone leaves it or the pass ends.
  void acquire(Unit& unit);

  // For recorded steps: see graphs::HostState.
  void describe(graphs::Fingerprint& now) const;
  std::function<void()> keep();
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
  void start(Unit& unit) const;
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
