#include "tools/cli/commands/profile.h"

#include <algorithm>

#include "core/errors/fail.h"

namespace tessera::cli {

void StepProfile::on_begin(const train::RunPlan& plan) {
  before_first_ = std::max(plan.first_step, std::min(plan.first_step + warm_up_steps, plan.steps - 1));
  last_ = std::min(before_first_ + profiled_steps, plan.steps);
  on_update(plan.first_step);
}

void StepProfile::on_update(int64_t step) {
  if (step == before_first_) profiler_.emplace();
  if (step == last_ && profiler_) profiler_->stop();
}

std::string StepProfile::report(const std::filesystem::path& trace) const {
  if (!profiler_) return "";
  profiler_->save_chrome_trace(trace);
  return detail::text("\nThe profile of steps {} to {}, whose trace is in {}:\n\n{}\n", before_first_ + 1, last_, trace,
                      profiler_->table());
}

}  // namespace tessera::cli
