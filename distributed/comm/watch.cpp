#include "distributed/comm/watch.h"

#include "core/fail.h"

namespace tessera::detail {

Watch::Waiting::Waiting(Watch& watch, const Ticket& ticket, const Call& call) : watch_(watch) {
  const std::lock_guard lock(watch_.mutex_);
  entry_ = watch_.waits_.insert(watch_.waits_.end(), {ticket, call, Clock::now()});
}

Watch::Waiting::~Waiting() {
  const std::lock_guard lock(watch_.mutex_);
  watch_.waits_.erase(entry_);
}

Ticket Watch::next_ticket(const std::string& channel, const std::vector<int>& ranks) {
  const std::lock_guard lock(mutex_);
  if (has_returned_) fail("ProcessGroup: its job has ended; use a group only inside the function given to dist::run");
  const auto [entry, is_new] = channels_.try_emplace(channel);
  if (is_new) entry->second = {channel, ranks};
  return {&entry->second, entry->second.posted++};
}

RankStatus Watch::status() const {
  const std::lock_guard lock(mutex_);
  RankStatus status{.has_returned = has_returned_};
  for (const auto& [name, channel] : channels_) status.posted[name] = channel.posted;
  for (const auto& [ticket, call, start] : waits_) {
    status.waits.push_back(
        {ticket.channel->name, ticket.channel->ranks, ticket.sequence, describe(call), seconds_since(start)});
  }
  return status;
}

}  // namespace tessera::detail
