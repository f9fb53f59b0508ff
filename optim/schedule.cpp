#include "optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "autograd/ops/creation.h"
#include "core/errors/require.h"
#include "core/graph/recording.h"
#include "optim/optimizer_state.h"
#include "optim/state_reader.h"

namespace tessera::optim {

using namespace detail;

namespace {

/// From 0 at step 0 to 1 at `steps` and after.
double progress(int64_t step, int64_t steps) {
  return step >= steps ? 1 : static_cast<double>(step) / static_cast<double>(steps);
}

void require_schedule(std::string_view op, const Schedule& schedule) {
  if (!schedule) fail("{}: the schedule is empty", op);
}

}  // namespace

Schedule constant_schedule(double factor) {
  require_non_negative("constant_schedule", "factor", factor);
  return [factor](int64_t) { return factor; };
}

Schedule cosine_schedule(int64_t steps, double end_factor) {
  require_non_negative("cosine_schedule", "steps", steps);
  require_non_negative("cosine_schedule", "end_factor", end_factor);
  return [=](int64_t step) {
    return end_factor + (1 - end_factor) * (1 + std::cos(std::numbers::pi * progress(step, steps))) / 2;
  };
}

Schedule linear_schedule(int64_t steps, double start_factor, double end_factor) {
  require_non_negative("linear_schedule", "steps", steps);
  require_non_negative("linear_schedule", "start_factor", start_factor);
  require_non_negative("linear_schedule", "end_factor", end_factor);
  return [=](int64_t step) { return std::lerp(start_factor, end_factor, progress(step, steps)); };
}

Schedule step_schedule(int64_t step_size, double gamma) {
  require_positive("step_schedule", "step_size", step_size);
  require_non_negative("step_schedule", "gamma", gamma);
  return [=](int64_t step) {
    const int64_t decays = step / step_size;
    return std::pow(gamma, static_cast<double>(decays));
  };
}

Schedule warmup_schedule(int64_t steps, Schedule after) {
  require_non_negative("warmup_schedule", "steps", steps);
  require_schedule("warmup_schedule", after);
  Schedule ramp = [steps, peak = after(0)](int64_t step) { return peak * progress(step + 1, steps); };
  return sequential_schedule(std::move(ramp), steps, std::move(after));
}

Schedule sequential_schedule(Schedule first, int64_t steps, Schedule after) {
  require_non_negative("sequential_schedule", "steps", steps);
  require_schedule("sequential_schedule", first);
  require_schedule("sequential_schedule", after);
  return [first = std::move(first), steps, after = std::move(after)](int64_t step) {
    return step < steps ? first(step) : after(step - steps);
  };
}

LRScheduler::LRScheduler(Optimizer& optimizer, Schedule schedule)
    : optimizer_(&optimizer), schedule_(std::move(schedule)) {
  require_schedule("LRScheduler", schedule_);
  set_step(0);
}

int64_t LRScheduler::current_step() const {
  graphs::refuse("current_step", "a replay would keep this count; read it outside, and pass it as a tensor");
  return step_;
}

void LRScheduler::step() {
  graphs::track(lifetime_.token, [](graphs::HostState&) {});  // The recording must not outlive the scheduler.
  graphs::repeat_on_host("LRScheduler::step", OptimizerAccess::state(*optimizer_).device_lrs,
                         [this] { set_step(step_ + 1); });
}

void LRScheduler::set_step(int64_t step) {
  const auto factor_of = [step](const Schedule& schedule) {
    const double factor = schedule(require_non_negative("LRScheduler", "step", step));
    if (factor >= 0 && std::isfinite(factor)) return factor;
    fail("LRScheduler: the schedule gave {} at step {}; it must be 0 or more", factor, step);
  };
  const double shared = factor_of(schedule_);
  const std::vector<ParamGroup>& groups = optimizer_->param_groups();
  // A group added later starts from the rate that it was added with.
  OptimizerState& state = OptimizerAccess::state(*optimizer_);
  while (base_lrs_.size() < groups.size()) base_lrs_.push_back(state.initial_lrs[base_lrs_.size()]);
  for (size_t group = 0; group < groups.size(); ++group) {
    const Schedule& own = groups[group].schedule;
    set_current_lr(state, group, base_lrs_[group] * (own ? factor_of(own) : shared));
  }
  step_ = step;
}

StateDict LRScheduler::state_dict() const { return {{"step", full({}, step_)}, {"base_lrs", from_vector(base_lrs_)}}; }

void LRScheduler::load_state_dict(const StateDict& state) {
  StateReader reader(state);
  const auto step = reader.take("step", {}).item<int64_t>();
  auto base_lrs =
      reader.take("base_lrs", {static_cast<int64_t>(optimizer_->param_groups().size())}).to_vector<double>();
  reader.require_all_taken();
  if (step < 0 ||
      !std::all_of(base_lrs.begin(), base_lrs.end(), [](double lr) { return lr >= 0 && std::isfinite(lr); })) {
    fail<InputError>("load_state_dict: the schedule's step ({}) and rates must be 0 or more", step);
  }
  base_lrs_ = std::move(base_lrs);
  set_step(step);
  // So that a later schedule starts from them too, also if the optimizer's own saved state does not have them.
  OptimizerAccess::state(*optimizer_).initial_lrs = base_lrs_;
}

}  // namespace tessera::optim
