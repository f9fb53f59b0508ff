#include "tools/trainer/divergence.h"

#include <cmath>

#include "core/errors/fail.h"

namespace tessera::detail {

void DivergenceCheck::observe(const train::StepReport& report) {
  last_ = report;
  if (std::isfinite(report.loss) || patience_ == 0) {
    streak_ = 0;
    return;
  }
  if (streak_++ == 0) first_ = report;
  if (streak_ >= patience_) fail_run();
}

void DivergenceCheck::check_ending(const std::optional<std::string>& diverged_parameter) const {
  if (has_diverged()) fail_run();
  if (!diverged_parameter || patience_ == 0) return;
  fail(
      "train: the weights are not finite after step {}: '{}' holds a NaN or an infinity, so they were not saved; lower "
      "the learning rate (it was {:.3g}), or clip the gradients",
      last_.step, *diverged_parameter, last_.lr);
}

void DivergenceCheck::fail_run() const {
  fail(
      "train: the loss became {} at step {} and had not recovered when the run stopped at step {}; lower the learning "
      "rate (it was {:.3g}), clip the gradients, or find the operation with --detect-anomaly",
      std::isnan(first_.loss) ? "NaN" : "infinite", first_.step, first_.step + streak_ - 1, first_.lr);
}

}  // namespace tessera::detail
