#include "distributed/pipeline/schedule.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <map>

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

/// ZB-H1, from Qi et al., "Zero Bubble Pipeline Parallelism". It is 1F1B in which stage s computes the weights'
/// gradients s micro-batches late. Gradients then travel back sooner, and that backlog fills the wait at the end.
std::vector<Action> zero_bubble(const Workload& work, int stage) {
  std::vector<Action> actions;
  for (const Action& action : one_f_one_b(work, stage)) {
    actions.push_back(action);
    if (action.pass == Pass::backward && action.micro_batch >= stage)
      actions.push_back({Pass::weights, stage, action.micro_batch - stage});
  }
  for (int late = std::max(work.micro_batches - stage, 0); work.has_backward && late < work.micro_batches; ++late)
    actions.push_back({Pass::weights, stage, late});
  return actions;
}

/// ZB-V, from the same paper. A stage has a chunk on the way down the V and one on the way up. The pattern is made for
/// at least 2P - 1 micro-batches, and those that are missing leave gaps.
std::vector<Action> zbv(const Workload& work, int stage) {
  using Step = std::pair<Pass, int>;
  std::vector<Action> actions;
  std::map<Step, int> taken;
  const auto repeat = [&](int times, std::initializer_list<Step> steps) {
    for (int time = 0; time < times; ++time) {
      for (const Step& step : steps) {
        const Action action{step.first, step.second, taken[step]++};
        if (action.micro_batch < work.micro_batches && (work.has_backward || action.pass == Pass::forward))
          actions.push_back(action);
      }
    }
  };
  const int down = stage;
  const int up = work.chunks - 1 - stage;
  const int to_turn = work.stages - stage;
  using enum Pass;
  // Until the first micro-batch comes back up, and then until its gradient does.
  repeat(2 * to_turn - 1, {{forward, down}});
  repeat(stage, {{forward, up}, {forward, down}});
  repeat(to_turn, {{forward, up}, {backward, up}, {weights, up}});
  // The steady state.
  repeat(work.micro_batches - work.stages,
         {{forward, down}, {backward, down}, {weights, down}, {forward, up}, {backward, up}, {weights, up}});
  // The last gradients go first, since other stages wait for them.
  repeat(stage, {{backward, down}, {backward, up}});
  repeat(to_turn, {{backward, down}, {weights, down}});
  repeat(stage, {{weights, up}});
  repeat(stage, {{weights, down}});
  return actions;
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
    case PipelineSchedule::zero_bubble:
      return {{.kind = kind, .name = "zero-bubble", .actions_of_stage = zero_bubble, .splits_backward = true}};
    case PipelineSchedule::zbv:
      return {{.kind = kind,
               .name = "zbv",
               .actions_of_stage = zbv,
               .chunks_per_stage = 2,
               .splits_backward = true,
               .folds = true}};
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
  static constexpr std::array names = {"forward", "backward", "weight"};
  return text("the {} pass of micro-batch {} through chunk {}", names.at(static_cast<size_t>(action.pass)),
              action.micro_batch, action.chunk);
}

ActionLists list_actions(PipelineSchedule kind, const Workload& work) {
  ActionLists lists(work.stages);
  for (int stage = 0; stage < work.stages; ++stage) lists[stage] = traits_of(kind).actions_of_stage(work, stage);
  return lists;
}

Schedule::Schedule(PipelineSchedule kind, const Workload& work, ActionLists lists)
    : traits_(&traits_of(kind)), work_(work), lists_(std::move(lists)) {
  if (std::ssize(lists_) != work.stages) fail("schedule: there are {} lists for {} stages", lists_.size(), work.stages);
  locate_actions();
  order_messages();
}

void Schedule::order_messages() {
  const std::vector<double> ends = play([](const Action&) { return 1.0; });
  rounds_.assign(ends.begin(), ends.end());
  senders_.resize(work_.stages);
  for (int stage = 0; stage < work_.stages; ++stage) {
    for (const Action& action : lists_[stage]) {
      const std::optional<Action> sender = producer(action);
      if (sender && stage_of(*sender) != stage) senders_[stage].push_back(*sender);
    }
    std::ranges::sort(senders_[stage], {}, [this](const Action& sender) { return message_order(sender); });
  }
}

size_t Schedule::index_of(const Action& action) const {
  return (static_cast<size_t>(action.pass) * work_.chunks + action.chunk) * work_.micro_batches + action.micro_batch;
}

void Schedule::locate_actions() {
  const size_t passes = !work_.has_backward ? 1 : traits_->splits_backward ? 3 : 2;
  positions_.assign(passes * work_.chunks * work_.micro_batches, nowhere);
  for (int stage = 0; stage < work_.stages; ++stage) {
    int next = 0;
    for (const Action& action : lists_[stage]) {
      const bool exists = action.chunk >= 0 && action.chunk < work_.chunks && action.micro_batch >= 0 &&
                          action.micro_batch < work_.micro_batches && index_of(action) < positions_.size();
      if (!exists || stage_of(action) != stage) fail("schedule: {} does not belong on stage {}", action, stage);
      if (position(action) != nowhere) fail("schedule: {} is listed twice", action);
      require_predecessors(action);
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

/// Among the actions located so far.
void Schedule::require_predecessors(const Action& action) const {
  const auto [pass, chunk, micro_batch] = action;
  if (pass == Pass::forward) return;
  const bool is_backward = pass == Pass::backward;
  if (position({is_backward ? Pass::forward : Pass::backward, chunk, micro_batch}) == nowhere) {
    fail("schedule: {} does not follow its {} pass", action, is_backward ? "forward" : "backward");
  }
  if (micro_batch > 0 && position({pass, chunk, micro_batch - 1}) == nowhere) {
    fail("schedule: {} does not follow that of micro-batch {}", action, micro_batch - 1);
  }
}

std::optional<Action> Schedule::neighbour(const Action& action, int offset) const {
  const int chunk = action.chunk + (action.pass == Pass::forward ? offset : -offset);
  if (action.pass == Pass::weights || chunk < 0 || chunk >= work_.chunks) return std::nullopt;
  return Action{action.pass, chunk, action.micro_batch};
}

std::optional<Action> Schedule::producer(const Action& action) const { return neighbour(action, -1); }
std::optional<Action> Schedule::consumer(const Action& action) const { return neighbour(action, 1); }

bool Schedule::defers_weights(const Action& backward) const {
  if (!traits_->splits_backward) return false;
  return consumer(backward) || position({Pass::weights, backward.chunk, backward.micro_batch}) > position(backward) + 1;
}

double Schedule::duration(const std::vector<double>& forward_times, const std::vector<double>& backward_times,
                          const std::vector<double>& weight_times) const {
  const std::vector<double> ends = play([&](const Action& action) {
    if (action.pass == Pass::forward) return forward_times[action.chunk];
    const double deferred = traits_->splits_backward && !weight_times.empty() ? weight_times[action.chunk] : 0;
    return action.pass == Pass::weights ? deferred : backward_times[action.chunk] - deferred;
  });
  return ends.empty() ? 0 : std::ranges::max(ends);
}

// Plays the lists as the executor does, where a stage waits for nothing but the message that its next action takes.
std::vector<double> Schedule::play(const std::function<double(const Action&)>& time_of) const {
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
    clocks[stage] += time_of(action);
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
