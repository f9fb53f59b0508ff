#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "autograd/profiler.h"
#include "tools/trainer/callback.h"

namespace tessera::cli {

/// Profiles a few of a run's steps, once the first ones have set everything up.
class StepProfile final : public train::Callback {
 public:
  /// Graph mode replays from the fourth or fifth step on.
  static constexpr int64_t warm_up_steps = 6;
  static constexpr int64_t profiled_steps = 10;

  void on_begin(const train::RunPlan& plan) override;
  void on_update(int64_t step) override;

  /// Writes the Chrome trace, and returns the tables under a line that says what they cover.
  std::string report(const std::filesystem::path& trace) const;

 private:
  int64_t before_first_ = 0;
  int64_t last_ = 0;
  std::optional<Profiler> profiler_;
};

}  // namespace tessera::cli
