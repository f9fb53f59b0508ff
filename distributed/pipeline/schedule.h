#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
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

  /// The round in which it runs if all stages move in step, each taking a round for an action.
  int round(const Action& action) const { return rounds_[index_of(action)]; }
  /// One order of all messages, by the action that sends each: by round, and then by stage.
  std::pair<int, int> message_order(const Action& sender) const { return {round(sender), stage_of(sender)}; }
  /// The actions whose results this stage receives, in that order.
  const std::vector<Action>& senders_to(int stage) const { return senders_[stage]; }

  /// When the last action ends, given how long each chunk's passes take and with messages free.
  double duration(const std::vector<double>& forward_times, const std::vector<double>& backward_times) const;

 private:
  size_t index_of(const Action& action) const;
  std::optional<Action> neighbour(const Action& action, int offset) const;
  void locate_actions();
  /// When each action ends.
  std::vector<double> play(const std::vector<double>& forward_times, const std::vector<double>& backward_times) const;
  void order_messages();

  Workload work_;
  ActionLists lists_;
  std::vector<int> positions_;
  std::vector<int> rounds_;
  ActionLists senders_;
};

}  // namespace tessera::detail
