#pragma once

#include <chrono>
#include <vector>

#include "tools/trainer/callback.h"
#include "tools/trainer/step.h"

namespace tessera::detail {

/// Keeps steps' results on the device, so that the host waits once for many.
class ReportQueue {
 public:
  ReportQueue(int64_t capacity, Device device);

  /// `report` holds what the host knows. The queue must not be full.
  void push(const train::StepReport& report, const StepOutput& output);
  bool is_full() const { return static_cast<int64_t>(waiting_.size()) == values_.size(0); }
  /// Waits for the device, and returns the completed reports.
  std::vector<train::StepReport> drain();
  /// Leaves the time until now out of the next reports.
  void restart_clock() { start_ = std::chrono::steady_clock::now(); }

 private:
  Tensor values_;  ///< A row for each waiting step.
  std::vector<train::StepReport> waiting_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace tessera::detail
