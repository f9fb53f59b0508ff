#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "distributed/pipeline_options.h"

namespace tessera::detail {

enum class Pass : uint8_t {
  forward,
  backward,
  /// The second half of a backward pass that is split. The first computes the gradients of the chunk's inputs, which
  /// another stage waits for, and this one computes those of its weights, which none does.
  weights,
};

/// One pass of one micro-batch through one chunk of the model.
struct Action {
  Pass pass;
  int chunk;
  int micro_batch;

  friend bool operator==(const Action&, const Action&) = default;
};

std::string to_string(const Action& action);

/// What a schedule must cover.
struct Workload {
  int stages = 1;
  int chunks = 1;  ///< On all stages together.
  int micro_batches = 1;
  bool has_backward = true;

  friend bool operator==(const Workload&, const Workload&) = default;
};

/// Each stage's actions, in order.
using ActionLists = std::vector<std::vector<Action>>;

/// All that the library and the program know about one kind of schedule.
struct ScheduleTraits {
  dist::PipelineSchedule kind;
  std::string_view name;  ///< The value of `--pp-schedule`.
  /// Lists one stage's actions, for any number of micro-batches.
  std::vector<Action> (*actions_of_stage)(const Workload& work, int stage);
  /// The default number of chunks on each stage. Only a schedule that `interleaves` takes another.
  int chunks_per_stage = 1;
  /// A stage keeps the activations of all micro-batches, so the planner's search passes this schedule over.
  bool keeps_all_activations = false;
  /// It lists a `Pass::weights` for each backward pass.
  bool splits_backward = false;
  /// The chunks go down the stages and back up, in a V. Otherwise they are dealt to the stages in turn.
  bool folds = false;

  bool interleaves() const { return chunks_per_stage > 1 && !folds; }
  int stage_of_chunk(int chunk, int stages) const {
    return folds && chunk >= stages ? 2 * stages - 1 - chunk : chunk % stages;
  }
};

const std::vector<ScheduleTraits>& pipeline_schedules();
const ScheduleTraits& traits_of(dist::PipelineSchedule kind);
/// Joins the schedules' names with `separator`.
std::string schedule_names(std::string_view separator, bool only_interleaving = false);

ActionLists list_actions(dist::PipelineSchedule kind, const Workload& work);

/// Lists that are known to be complete and free of deadlock.
class Schedule {
 public:
  /// Throws, naming the action, if one is missing, repeated or misplaced, or would wait forever.
  Schedule(dist::PipelineSchedule kind, const Workload& work, ActionLists lists);
  Schedule(dist::PipelineSchedule kind, const Workload& work) : Schedule(kind, work, list_actions(kind, work)) {}

  const Workload& workload() const { return work_; }
  const std::vector<Action>& actions(int stage) const { return lists_[stage]; }
  int stage_of(const Action& action) const { return traits_->stage_of_chunk(action.chunk, work_.stages); }
  /// Its place in its stage's list.
  int position(const Action& action) const { return positions_[index_of(action)]; }

  /// The action in the neighbouring chunk whose result this one takes, and the one that takes this one's. Where a
  /// V turns, that chunk is on the same stage.
  std::optional<Action> producer(const Action& action) const;
  std::optional<Action> consumer(const Action& action) const;

  /// Whether a backward pass gains anything by leaving its weights' gradients to their own action.
  bool defers_weights(const Action& backward) const;

  /// The round in which it runs if all stages move in step, each taking a round for an action.
  int round(const Action& action) const { return rounds_[index_of(action)]; }
  /// One order of all messages, by the action that sends each: by round, and then by stage.
  std::pair<int, int> message_order(const Action& sender) const { return {round(sender), stage_of(sender)}; }
  /// The actions whose results this stage receives from other stages, in that order.
  const std::vector<Action>& senders_to(int stage) const { return senders_[stage]; }

  /// When the last action ends, given how long each chunk's passes take and with messages free. `weight_times`
  /// are the parts of the backward times that can be deferred; none can by default.
  double duration(const std::vector<double>& forward_times, const std::vector<double>& backward_times,
                  const std::vector<double>& weight_times = {}) const;

 private:
  size_t index_of(const Action& action) const;
  std::optional<Action> neighbour(const Action& action, int offset) const;
  void locate_actions();
  void require_predecessors(const Action& action) const;
  /// When each action ends.
  std::vector<double> play(const std::function<double(const Action&)>& time_of) const;
  void order_messages();

  const ScheduleTraits* traits_;
  Workload work_;
  ActionLists lists_;
  std::vector<int> positions_;
  std::vector<int> rounds_;
  ActionLists senders_;
};

}  // namespace tessera::detail
