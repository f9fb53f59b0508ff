#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace tessera::detail {

/// How an attempt at a job failed.
struct Incident {
  /// A process got SIGKILL or SIGSTOP. That says nothing about the job, however often it happens.
  bool is_from_outside = false;
  std::optional<int64_t> step{};  ///< The last that the attempt reported.
};

/// Decides whether a job that has failed is started again. A job's own failures *repeat* if they come at the same step.
/// The newest checkpoint would not show that: a job can fail twice by chance between two checkpoints.
class RestartPolicy {
 public:
  explicit RestartPolicy(int max_restarts = 0) : max_restarts_(max_restarts) {}

  /// Returns why the incident ends the job, as a clause to follow "because", or nothing if the job may restart.
  std::optional<std::string> refusal(const Incident& incident) const;
  void note_restart(const Incident& incident);

  int restarts() const { return restarts_; }
  int max_restarts() const { return max_restarts_; }

 private:
  int failures_with(const Incident& incident) const;

  int max_restarts_;
  int restarts_ = 0;
  std::optional<int64_t> failed_step_;
  int failures_ = 0;  ///< The job's own, in a row at that step.
};

}  // namespace tessera::detail
