#include "distributed/pipeline/schedule.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

using dist::PipelineSchedule;

constexpr int nowhere = -1;

/// The forward passes of a stage, counting the gaps of a last group of micro-batches that is not full.
int forward_slots(const Workload& work) { return (work.micro_batches + work.stages - 1) / work.stages * work.chunks; }

/// Runs `warm_up` forward passes, and then alternates between forward and backward.
///
/// Micro-batches go round in groups of one per stage, through each of the stage's chunks in turn. A last group that is
/// not full keeps its gaps, since leaving a micro-batch out everywhere cannot make any action wait longer.
std::vector<Action> alternate_after(int warm_up, const Workload& work, int stage) {
  const int passes = forward_slots(work);
  const int last_round = work.chunks / work.stages - 1;
  warm_up = std::min(warm_up, passes);

  std::vector<Action> actions;
  const auto add = [&](Pass pass, int step) {
    const int round = step % work.chunks / work.stages;
    const int chunk = (pass == Pass::forward ? round : last_round - round) * work.stages + stage;
    const int micro_batch = step / work.chunks * work.stages + step % work.stages;
    if (micro_batch < work.micro_batches) actions.push_back({pass, chunk, micro_batch});
  };
  for (int step = 0; step < passes + warm_up; ++step) {
    if (step < passes) add(Pass::forward, step);
    if (step >= warm_up && work.has_backward) add(Pass::backward, step - warm_up);
  }
  return actions;
}

std::vector<Action> gpipe(const Workload& work, int stage) { return alternate_after(forward_slots(work), work, stage); }

std::vector<Action> one_f_one_b(const Workload& work, int stage) {
  return alternate_after(work.stages - stage - 1, work, stage);
}

std::vector<Action> interleaved(const Workload& work, int stage) {
  if (work.micro_batches <= work.stages) return gpipe(work, stage);
  return alternate_after(2 * (work.stages - stage - 1) + work.chunks - work.stages, work, stage);
}

/// The table of schedules. It is a switch, so that an enumerator without a row does not compile.
std::optional<ScheduleTraits> schedule_row(PipelineSchedule kind) {
  switch (kind) {
    case PipelineSchedule::gpipe:
      return {{.kind = kind, .name = "gpipe", .actions_of_stage = gpipe, .keeps_all_activations = true}};
    case PipelineSchedule::one_f_one_b:
      return {{.kind = kind, .name = "1f1b", .actions_of_stage = one_f_one_b}};
    case PipelineSchedule::interleaved:
      return {{.kind = kind, .name = "interleaved", .actions_of_stage = interleaved, .chunks_per_stage = 2}};
  }
  return std::nullopt;
}

}  // namespace

const std::vector<ScheduleTraits>& pipeline_schedules() {
  static const std::vector<ScheduleTraits> table = [] {
    std::vector<ScheduleTraits> rows;
    while (const auto row = schedule_row(static_cast<PipelineSchedule>(rows.size()))) rows.push_back(*row);
    return rows;
  }();
  return table;
}

const ScheduleTraits& traits_of(PipelineSchedule kind) { return pipeline_schedules().at(static_cast<size_t>(kind)); }

std::string schedule_names(std::string_view separator, bool only_interleaving) {
  std::vector<std::string_view> names;
  for (const ScheduleTraits& row : pipeline_schedules()) {
    if (!only_interleaving || row.interleaves()) names.push_back(row.name);
  }
  return fmt::to_string(fmt::join(names, separator));
}

std::string to_string(const Action& action) {
  return text("the {} pass of micro-batch {} through chunk {}", action.pass == Pass::forward ? "forward" : "backward",
              action.micro_batch, action.chunk);
}

ActionLists list_actions(PipelineSchedule kind, const Workload& work) {
  ActionLists lists(work.stages);
  for (int stage = 0; stage < work.stages; ++stage) lists[stage] = traits_of(kind).actions_of_stage(work, stage);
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
