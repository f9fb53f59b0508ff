#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "core/errors/fail.h"
#include "tools/cli/options/words.h"

namespace tessera::cli {

/// Divides the time since it was made among named phases.
class WallClock {
 public:
  /// Gives a phase that was timed elsewhere its part of the current lap.
  void take(const std::string& phase, double seconds) {
    phases_.push_back(detail::text("{} {:.2f}", phase, seconds));
    total_ += seconds;
  }
  /// Gives a phase all the time that none has yet.
  void lap(const std::string& phase) {
    take(phase, std::chrono::duration<double>(Clock::now() - start_).count() - total_);
  }

  std::string line() const { return detail::text("wall time {:.2f} s: {}\n", total_, join(phases_, ", ")); }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point start_ = Clock::now();
  std::vector<std::string> phases_;
  double total_ = 0;
};

}  // namespace tessera::cli
