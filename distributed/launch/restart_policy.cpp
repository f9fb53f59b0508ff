#include "distributed/launch/restart_policy.h"

#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

/// A passing fault, such as a file system that is briefly away, often outlasts one quick restart.
constexpr int most_failures_at_one_step = 3;

}  // namespace

int RestartPolicy::failures_with(const Incident& incident) const {
  return incident.step == failed_step_ ? failures_ + 1 : 1;
}

std::optional<std::string> RestartPolicy::refusal(const Incident& incident) const {
  if (restarts_ >= max_restarts_) {
    return text("the job has reached its limit of {} restart{}", max_restarts_, max_restarts_ == 1 ? "" : "s");
  }
  if (incident.is_from_outside || failures_with(incident) < most_failures_at_one_step) return std::nullopt;
  return text("the job has failed {} times in a row {}", most_failures_at_one_step,
              incident.step ? text("after step {}", *incident.step) : "without reporting a step");
}

void RestartPolicy::note_restart(const Incident& incident) {
  ++restarts_;
  if (incident.is_from_outside) return;
  failures_ = failures_with(incident);
  failed_step_ = incident.step;
}

}  // namespace tessera::detail
