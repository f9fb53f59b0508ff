#include "distributed/health/call_tracker.h"

#include <algorithm>
#include <set>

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

using Statuses = std::vector<RankStatus>;

/// The ranks that have not made the call.
std::vector<int> absent_from(const RankStatus::Wait& wait, const Statuses& ranks) {
  std::vector<int> absent;
  for (const int rank : wait.ranks) {
    const auto& posted = ranks.at(rank).posted;
    const auto count = posted.find(wait.channel);
    if (count == posted.end() || count->second <= wait.sequence) absent.push_back(rank);
  }
  return absent;
}

Failure lost(int rank, double seconds) {
  return {Failure::Kind::lost_rank,
          text("rank {} has not answered for {:.1f} s: its process has died or is frozen, or its link is down", rank,
               seconds)};
}

/// Follows who waits for whom, from a wait that has timed out to its cause.
Failure explain_time_out(int first_waiter, const RankStatus::Wait& first_wait, const Statuses& ranks, double timeout) {
  const std::string symptom = text("rank {} timed out after {} s in {}", first_waiter, timeout, first_wait.call);
  std::vector<std::pair<int, const RankStatus::Wait*>> chain = {{first_waiter, &first_wait}};
  std::set<int> seen = {first_waiter};
  std::set<int> stalled;
  std::string cycle;
  for (size_t link = 0; link < chain.size(); ++link) {
    const auto [waiter, wait] = chain[link];
    for (const int rank : wait->ranks) {
      if (ranks.at(rank).silent_seconds > timeout / 2) return lost(rank, ranks.at(rank).silent_seconds);
    }
    const std::vector<int> absent = absent_from(*wait, ranks);
    if (!absent.empty()) cycle += text("rank {} waits for {} in {}; ", waiter, name_ranks(absent), wait->call);
    for (const int rank : absent) {
      if (!seen.insert(rank).second) continue;
      if (ranks.at(rank).waits.empty()) stalled.insert(rank);
      for (const RankStatus::Wait& next : ranks.at(rank).waits) chain.emplace_back(rank, &next);
    }
  }
  if (!stalled.empty()) {
    return {.message = text("{} stalled: {}; if that much work between calls is expected, raise the time-out",
                            name_ranks({stalled.begin(), stalled.end()}), symptom)};
  }
  if (!cycle.empty()) {
    return {.message = text("deadlock: {}: {}every rank must make its calls in the same order", symptom, cycle)};
  }
  return {.message = text("{}, which {} all made: a link is down, or their calls differ; check_collectives names "
                          "a mismatch",
                          symptom, name_ranks(first_wait.ranks))};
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

std::optional<Failure> diagnose(const Statuses& ranks, double timeout_seconds) {
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    if (ranks[rank].silent_seconds > timeout_seconds) return lost(rank, ranks[rank].silent_seconds);
    for (const RankStatus::Wait& wait : ranks[rank].waits) {
      std::vector<int> returned = absent_from(wait, ranks);
      std::erase_if(returned, [&](int absent) { return !ranks.at(absent).has_returned; });
      if (!returned.empty()) {
        return Failure{.message = text("{} returned early, while rank {} waits in {}; every rank must make the same "
                                       "calls",
                                       name_ranks(returned), rank, wait.call)};
      }
      if (wait.seconds > timeout_seconds) return explain_time_out(rank, wait, ranks, timeout_seconds);
    }
  }
  return std::nullopt;
}

}  // namespace tessera::detail
