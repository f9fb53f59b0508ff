#pragma once

#include "tools/trainer/callback.h"

namespace tessera::detail {

/// Stops a run whose loss stays NaN or infinite.
class DivergenceCheck {
 public:
  /// A patience of 0 never throws.
  explicit DivergenceCheck(int64_t patience) : patience_(patience) {}

  /// Throws once `patience` losses in a row are not finite.
  void observe(const train::StepReport& report);
  /// Throws if the run ends on such losses, unless that is one skipped step, which did no harm, or if it ends
  /// with a parameter that has diverged.
  void check_ending(const std::optional<std::string>& diverged_parameter) const;
  /// Whether such losses have reached the weights, which are then not worth a checkpoint.
  bool has_diverged() const { return streak_ > 1 || (streak_ == 1 && !first_.skipped); }

 private:
  [[noreturn]] void fail_run() const;

  int64_t patience_;
  int64_t streak_ = 0;
  train::StepReport first_;
  train::StepReport last_;
};

}  // namespace tessera::detail
