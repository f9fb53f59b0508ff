#pragma once

#include <list>
#include <set>

#include "core/graph/plan.h"
#include "core/graph/recorder.h"

namespace tessera::detail::graphs {

/// The recordings of one function, and the choice between running it and replaying one.
///
/// A call selects the recording whose signature and watched host state it matches. That recording is in one of these
/// states:
/// - Unconfirmed. The function runs and is recorded. When two runs in a row give the same trace, with no obstacle, the
///   recording is confirmed. After too many runs it throws or, if the call allows that, becomes eager.
/// - Confirmed. The call is replayed, from a plan that the first replay builds. The function runs instead when the
///   recording's memory has been replaced, when the call is the first of an epoch, or when a check is due. A difference
///   in a check throws, since earlier replays may have been wrong. Any other difference makes it unconfirmed again.
/// - Eager. The function runs unrecorded from then on. A step that is too long to record also ends here.
///
/// Invariants:
/// - Each call runs the function or replays it, exactly once.
/// - A plan runs only while every outside buffer is the memory that was recorded, and only from the host state with
///   which its recording began.
/// - A call that throws takes its recording with it.
class StepCache {
 public:
  struct Options {
    bool fuses;
    bool captures;
    int64_t check_every;
    int64_t max_recordings;
    Recorder::OriginSource origin;
  };

  struct Call {
    std::vector<Array> arguments;
    std::vector<int64_t> values;
    std::vector<SamplePosition> positions;  ///< That the arguments carry.
    // As in GraphCall.
    std::vector<int64_t> epochs{};
    bool may_run_eagerly = false;
  };

  struct Results {
    std::vector<Array> arrays;
    std::shared_ptr<const void> extra;  ///< Replays give that of their recording.
  };

  /// Gets copies of the arguments.
  using Function = std::function<Results(const std::vector<Array>& arguments)>;

  struct Outcome {
    Results results;
    const Plan* plan = nullptr;  ///< Null if the function ran.
    int64_t recorded_launches = 0;
  };

  explicit StepCache(const Options& options) : options_(options) {}

  Outcome operator()(const Call& call, const Function& function);
  void clear();
  void release_arenas() { arenas_.release(); }

 private:
  struct Recording {
    std::vector<int64_t> signature;
    /// Where the arguments are copied to. Recordings with one signature share them.
    std::vector<Array> arguments;
    Record record{};
    std::shared_ptr<const void> extra{};
    std::map<std::string, uint64_t> draws_by_module{};  ///< As the step left them.
    bool is_confirmed = false;
    std::unique_ptr<Plan> plan{};
    int recordings_in_a_row = 0;
    std::set<std::vector<int64_t>> epochs{};  ///< The latest in which the function has been seen to do this.
    bool runs_eagerly = false;
  };

  /// Why the function runs.
  enum class Reason : uint8_t {
    unconfirmed,
    new_epoch,  ///< The step may change here.
    check,      ///< It must not have changed.
  };

  enum class Fit : uint8_t {
    none,   ///< It is of another step.
    stale,  ///< It is of this step, on memory that has since been replaced.
    current,
  };

  static Fit fit_of(const Recording& recording);
  /// Moves this call's recording to the front, or puts a blank one there.
  Fit find(const Call& call);
  Results record(const Call& call, const Function& function, Reason reason);
  Results replay(const Call& call);

  Options options_;
  std::list<Recording> recordings_;  ///< The latest used first.
  Arenas arenas_;
  int64_t unchecked_replays_ = 0;
  /// Checks come often at first: a counter in the function advances only in them, and may soon take another branch.
  int64_t next_check_ = 8;
};

}  // namespace tessera::detail::graphs
