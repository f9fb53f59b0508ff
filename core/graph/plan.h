#pragma once

#include <list>
#include <memory>
#include <vector>

#include "core/dispatch/backend.h"
#include "core/error.h"
#include "core/graph/arena.h"
#include "core/graph/passes/carried_copies.h"
#include "core/graph/scratch_pool.h"
#include "core/portable/error_word.h"
#include "core/random.h"

namespace tessera::detail::graphs {

/// A replay ran out of memory when it had already updated some weights.
class UnfinishedUpdate : public OutOfMemoryError {
 public:
  using OutOfMemoryError::OutOfMemoryError;
};

/// A trace, optimised and ready to run.
class Plan {
 public:
  Plan(Trace trace, bool fuses, bool captures);

  /// Repeats the step, whose trace is current. Returns copies of its results.
  std::vector<Array> run(Arenas& arenas, SamplePosition position);

  /// Takes the host steps' functions from a later trace with the same steps, as what they capture cannot be compared.
  void adopt_host_steps(const Trace& later);

  /// Without the step that holds the results.
  int64_t launches() const { return std::ssize(launches_) - 1; }
  int64_t arena_bytes() const;

 private:
  /// Consecutive steps that are all for the host, or all for one device to repeat by itself.
  struct Segment {
    size_t begin;
    size_t end;
    bool can_be_captured;
    std::unique_ptr<Capture> capture{};
  };

  /// The keys of all draws on one device, three words each.
  struct Places {
    std::vector<Draw> draws;
    Array words;
  };

  /// What the stand-ins borrow from. It is filled only during a run, and stays so if that throws, for the sake of any
  /// collective still under way.
  using Lenders = std::vector<std::shared_ptr<Storage>>;

  void prepare_draws();
  void cut_into_segments(bool captures);
  void borrow_memory(Arenas& arenas);
  void upload_places(SamplePosition position);
  ScratchPool& scratch_for(const Stream& stream);
  void run_segment(Segment& segment);

  Trace trace_;
  ArenaLayout layout_;
  CarriedCopies carried_{trace_};
  std::vector<Launch> launches_;
  std::list<ScratchPool> scratch_;
  std::vector<Segment> segments_;
  std::vector<Places> places_;
  std::vector<int64_t> host_words_;
  std::shared_ptr<Lenders> lenders_ = std::make_shared<Lenders>();
  std::vector<void*> arena_addresses_;
  bool is_bound_ = false;
  bool has_updated_ = false;  ///< In this run.
  /// Every kernel has run at these addresses, and so has been compiled, planned and tuned.
  bool is_warm_ = false;
  ErrorWord host_errors_;
};

}  // namespace tessera::detail::graphs
