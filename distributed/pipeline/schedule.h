#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "distributed/pipeline_options.h"

namespace tessera::detail {

enum class Pass : uint8_t { forward, backward };

/// One pass of one micro-batch through one chunk of the model.
struct Action {
  Pass pass;
  int chunk;
  int micro_batch;

  friend bool operator==(const Action&, const Action&) = default;
};

std::string to_string(const Action& action);

/// What a schedule must cover. Chunk c runs on stage c % stages.
struct Workload {
  int stages = 1;
  int chunks = 1;  ///< On all stages together.
  int micro_batches = 1;
  bool has_backward = true;

  friend bool operator==(const Workload&, const Workload&) = default;
};

/// Each stage's actions, in order.
using ActionLists = std::vector<std::vector<Action>>;

/// Takes any number of micro-batches. Without backward passes, all kinds give the same lists.
ActionLists list_actions(dist::PipelineSchedule kind, const Workload& work);

/// Lists that are known to be complete and free of deadlock.
class Schedule {
 public:
  /// Throws, naming the action, if one is missing, repeated or misplaced, or would wait forever.
  Schedule(const Workload& work, ActionLists lists);

  const Workload& workload() const { return work_; }
  const std::vector<Action>& actions(int stage) const { return lists_[stage]; }
  int stage_of(const Action& action) const { return action.chunk % work_.stages; }
  /// Its place in its stage's list.
  int position(const Action& action) const { return positions_[index_of(action)]; }

  /// The action in the neighbouring chunk whose result this one takes, and the one that takes this one's.
  std::optional<Action> producer(const Action& action) const;
  std::optional<Action> consumer(const Action& action) const;

  /// When the last action ends, given how long each chunk's passes take and with messages free.
  double duration(const std::vector<double>& forward_times, const std::vector<double>& backward_times) const;

 private:
  size_t index_of(const Action& action) const;
  std::optional<Action> neighbour(const Action& action, int offset) const;
  void locate_actions();

  Workload work_;
  ActionLists lists_;
  std::vector<int> positions_;
};

}  // namespace tessera::detail
