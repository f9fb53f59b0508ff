#pragma once

#include <set>
#include <vector>

#include "distributed/sharding/flat_model.h"

namespace tessera::detail {

/// Brings the values that the model computes with up to date with the owned weights: after each update where weights
/// stay whole, and unit by unit in each pass where they are sharded.
///
/// A pass gathers its units in one order on every rank, including those that this rank's branches skip.
class Gatherer {
 public:
  Gatherer(FlatModel& flat, bool overlaps) : flat_(flat), overlaps_(overlaps) {
    for (Unit& unit : flat.units) order_.push_back(&unit);
  }

  /// `rounds` also copies masters that an update has already rounded into the values, and covers frozen weights.
  void publish(bool rounds);
  void absorb_edits();
  void provide_value(const Member& member);
  /// Waits for every gather of whole weights.
  void drain();

  enum class Direction : uint8_t { forward, backward };
  void begin_pass(int chunk, Direction direction);
  void end_pass();

  void enter(Unit& unit);
  void leave(Unit& unit);
  /// Makes the unit's weights whole, until someone leaves it or the pass ends.
  void acquire(Unit& unit);

  /// The units as forward reaches them. It starts as the model's order, and is corrected after the first pass.
  const std::vector<Unit*>& order() const { return order_; }

 private:
  void start(Unit& unit);
  static void release(Unit& unit);
  void learn_order();

  FlatModel& flat_;
  bool overlaps_;
  std::vector<Unit*> order_;
  std::set<int> learnt_chunks_;

  bool in_pass_ = false;
  bool learning_ = false;
  std::vector<Unit*> sequence_;
  size_t started_ = 0;
  int uses_ = 0;
};

}  // namespace tessera::detail
