#include "distributed/pipeline/schedule.h"

#include <algorithm>

#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

using dist::PipelineSchedule;

constexpr int nowhere = -1;

/// How many forward passes a stage runs before it starts to alternate.
int warm_up_length(PipelineSchedule kind, const Workload& work, int stage, int passes) {
  const int later_stages = work.stages - stage - 1;
  if (!work.has_backward || kind == PipelineSchedule::gpipe) return passes;
  if (kind == PipelineSchedule::one_f_one_b) return std::min(later_stages, passes);
  if (work.micro_batches <= work.stages) return passes;
  return std::min(2 * later_stages + work.chunks - work.stages, passes);
}

/// Micro-batches go round in groups of one per stage, through each of the stage's chunks in turn. A last group that is
/// not full keeps its gaps, since leaving a micro-batch out everywhere cannot make any action wait longer.
std::vector<Action> actions_of_stage(PipelineSchedule kind, const Workload& work, int stage) {
  const int groups = (work.micro_batches + work.stages - 1) / work.stages;
  const int passes = groups * work.chunks;
  const int last_round = work.chunks / work.stages - 1;

  std::vector<Action> actions;
  const auto add = [&](Pass pass, int step) {
    const int round = step % work.chunks / work.stages;
    const int chunk = (pass == Pass::forward ? round : last_round - round) * work.stages + stage;
    const int micro_batch = step / work.chunks * work.stages + step % work.stages;
    if (micro_batch < work.micro_batches) actions.push_back({pass, chunk, micro_batch});
  };
  const int warm_up = warm_up_length(kind, work, stage, passes);
  for (int step = 0; step < passes + warm_up; ++step) {
    if (step < passes) add(Pass::forward, step);
    if (step >= warm_up && work.has_backward) add(Pass::backward, step - warm_up);
  }
  return actions;
}

}  // namespace

std::string to_string(const Action& action) {
  return text("the {} pass of micro-batch {} through chunk {}", action.pass == Pass::forward ? "forward" : "backward",
              action.micro_batch, action.chunk);
}

ActionLists list_actions(PipelineSchedule kind, const Workload& work) {
  ActionLists lists(work.stages);
  for (int stage = 0; stage < work.stages; ++stage) lists[stage] = actions_of_stage(kind, work, stage);
  return lists;
}

Schedule::Schedule(const Workload& work, ActionLists lists) : work_(work), lists_(std::move(lists)) {
  if (std::ssize(lists_) != work.stages) fail("schedule: there are {} lists for {} stages", lists_.size(), work.stages);
  locate_actions();
  order_messages();
}

void Schedule::order_messages() {
  const std::vector<double> one_round(work_.chunks, 1);
  const std::vector<double> ends = play(one_round, one_round);
  rounds_.assign(ends.begin(), ends.end());
  senders_.resize(work_.stages);
  for (int stage = 0; stage < work_.stages; ++stage) {
    for (const Action& action : lists_[stage]) {
      if (const std::optional<Action> sender = producer(action)) senders_[stage].push_back(*sender);
    }
    std::ranges::sort(senders_[stage], {}, [this](const Action& sender) { return message_order(sender); });
  }
}

size_t Schedule::index_of(const Action& action) const {
  return (static_cast<size_t>(action.pass) * work_.chunks + action.chunk) * work_.micro_batches + action.micro_batch;
}

void Schedule::locate_actions() {
  const size_t passes = work_.has_backward ? 2 : 1;
  positions_.assign(passes * work_.chunks * work_.micro_batches, nowhere);
  for (int stage = 0; stage < work_.stages; ++stage) {
    int next = 0;
    for (const Action& action : lists_[stage]) {
      const bool exists = action.chunk >= 0 && action.chunk < work_.chunks && action.micro_batch >= 0 &&
                          action.micro_batch < work_.micro_batches && index_of(action) < positions_.size();
      if (!exists || stage_of(action) != stage) fail("schedule: {} does not belong on stage {}", action, stage);
      if (position(action) != nowhere) fail("schedule: {} is listed twice", action);
      if (action.pass == Pass::backward && position({Pass::forward, action.chunk, action.micro_batch}) == nowhere) {
        fail("schedule: {} does not follow its forward pass", action);
      }
      positions_[index_of(action)] = next++;
    }
  }
  if (const auto gap = std::find(positions_.begin(), positions_.end(), nowhere); gap != positions_.end()) {
    const auto index = static_cast<int>(gap - positions_.begin());
    const int row = index / work_.micro_batches;
    fail("schedule: {} is missing",
         Action{static_cast<Pass>(row / work_.chunks), row % work_.chunks, index % work_.micro_batches});
  }
}

std::optional<Action> Schedule::neighbour(const Action& action, int offset) const {
  const int chunk = action.chunk + (action.pass == Pass::forward ? offset : -offset);
  if (chunk < 0 || chunk >= work_.chunks) return std::nullopt;
  return Action{action.pass, chunk, action.micro_batch};
}

std::optional<Action> Schedule::producer(const Action& action) const { return neighbour(action, -1); }
std::optional<Action> Schedule::consumer(const Action& action) const { return neighbour(action, 1); }

double Schedule::duration(const std::vector<double>& forward_times, const std::vector<double>& backward_times) const {
  const std::vector<double> ends = play(forward_times, backward_times);
  return ends.empty() ? 0 : std::ranges::max(ends);
}

// Plays the lists as the executor does, where a stage waits for nothing but the message that its next action takes.
std::vector<double> Schedule::play(const std::vector<double>& forward_times,
                                   const std::vector<double>& backward_times) const {
  std::vector<double> ends(positions_.size());
  std::vector<double> clocks(work_.stages);
  std::vector<int> done(work_.stages);
  const auto try_next = [&](int stage) {
    if (done[stage] == std::ssize(lists_[stage])) return false;
    const Action& action = lists_[stage][done[stage]];
    if (const std::optional<Action> source = producer(action)) {
      if (done[stage_of(*source)] <= position(*source)) return false;
      clocks[stage] = std::max(clocks[stage], ends[index_of(*source)]);
    }
    clocks[stage] += (action.pass == Pass::forward ? forward_times : backward_times)[action.chunk];
    ends[index_of(action)] = clocks[stage];
    ++done[stage];
    return true;
  };
  for (bool moved = true; moved;) {
    moved = false;
    for (int stage = 0; stage < work_.stages; ++stage) {
      while (try_next(stage)) moved = true;
    }
  }
  for (int stage = 0; stage < work_.stages; ++stage) {
    if (done[stage] < std::ssize(lists_[stage])) {
      fail("schedule: deadlock; stage {} waits forever to run {}", stage, lists_[stage][done[stage]]);
    }
  }
  return ends;
}

}  // namespace tessera::detail
