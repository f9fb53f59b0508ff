#pragma once

#include <chrono>
#include <memory>

#include "distributed/collectives/communicator.h"

namespace tessera::detail {

/// Where the ranks that are threads of one process meet.
class ThreadHub;

/// Each step of each call first sleeps for a random time up to `longest_delay`, which brings out missing waits.
std::shared_ptr<ThreadHub> make_thread_hub(std::chrono::microseconds longest_delay);
/// The alarm of all the hub's ranks.
std::shared_ptr<Alarm> alarm_of(const std::shared_ptr<ThreadHub>& hub);
std::shared_ptr<Communicator> open_thread_group(std::shared_ptr<ThreadHub> hub, Membership members);

}  // namespace tessera::detail
