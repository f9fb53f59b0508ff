#include "distributed/health/call_tracker.h"

#include <algorithm>

#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

double running_seconds() {
  constexpr double longest_gap = 0.1;
  static std::mutex mutex;
  static Clock::time_point last_reading = Clock::now();
  static double total = 0;
  const std::lock_guard lock(mutex);
  const Clock::time_point now = Clock::now();
  total += std::min(std::chrono::duration<double>(now - last_reading).count(), longest_gap);
  last_reading = now;
  return total;
}

}  // namespace

Stopwatch::Stopwatch() : start_(running_seconds()) {}

double Stopwatch::seconds() const { return running_seconds() - start_; }

CallTracker::Waiting::Waiting(CallTracker& tracker, const Ticket& ticket, const Call& call) : tracker_(tracker) {
  const std::lock_guard lock(tracker_.mutex_);
  entry_ = tracker_.waits_.insert(tracker_.waits_.end(), {ticket, call});
}

CallTracker::Waiting::~Waiting() {
  const std::lock_guard lock(tracker_.mutex_);
  tracker_.waits_.erase(entry_);
}

Ticket CallTracker::next_ticket(const std::string& channel, const std::vector<int>& ranks) {
  const std::lock_guard lock(mutex_);
  if (has_returned_) fail("ProcessGroup: its job has ended; use a group only inside the function given to dist::run");
  const auto [entry, is_new] = channels_.try_emplace(channel);
  if (is_new) entry->second = {channel, ranks};
  return {&entry->second, entry->second.posted++};
}

RankStatus CallTracker::status() const {
  const std::lock_guard lock(mutex_);
  RankStatus status{.has_returned = has_returned_};
  for (const auto& [name, channel] : channels_) status.posted[name] = channel.posted;
  for (const auto& [ticket, call, age] : waits_) {
    status.waits.push_back(
        {ticket.channel->name, ticket.channel->ranks, ticket.sequence, describe(call), age.seconds()});
  }
  return status;
}

}  // namespace tessera::detail
