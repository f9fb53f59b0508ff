#pragma once

#include <atomic>
#include <chrono>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "distributed/collectives/call.h"
#include "distributed/health/failure.h"

// Failure detection. A blocked collective has no time-out of its own, because the rank that times out is seldom the one
// at fault. Instead each rank's CallTracker records what the rank has posted and what it waits for, and one observer
// passes the statuses of all ranks to `diagnose`. The observer is the launching thread if the ranks are threads
// (launch/thread_job.cpp), and rank 0's Monitor if they are processes (monitor.h).
//
// A rank is in one of four states:
//
//   running   It has no open wait. If another rank times out waiting for it, it has stalled.
//   waiting   It has an open `Waiting` for a call that it has posted. A cycle of waiting ranks is a deadlock.
//   returned  Its function has ended. This is final, so a rank that waits for one of its calls fails at once.
//   silent    Its status is older than the time-out: its process has died or is frozen, or its link is down.
//
// Invariants:
// - All members of a channel post its calls in one order, so rank r has made call n exactly if its count exceeds n.
// - Counts only grow. An old status can therefore delay a diagnosis, but a rank that it shows as returned has
//   made all the calls that it will ever make.
// - An Alarm keeps the first failure. Every wait checks the alarm, so all ranks leave their calls and report that
//   cause, and not its consequences. A process whose rank has not left within `grace_seconds` is ended.
namespace tessera::detail {

using Clock = std::chrono::steady_clock;

/// Measures a time-out. It leaves out the time for which this process was stopped, as by Ctrl-Z or a scheduler's
/// suspension, since no heartbeat could arrive then. Such a stop shows as a long gap between two readings of any
/// stopwatch, so whoever waits for a time-out must read one at least ten times a second.
class Stopwatch {
 public:
  Stopwatch();
  double seconds() const;

 private:
  double start_;
};

/// A sequence of calls that some ranks all make: a group's collectives, or the messages from one member to another.
struct Channel {
  std::string name;        ///< The same on all of them, and unique in the job.
  std::vector<int> ranks;  ///< In the world; a sender comes before its receiver.
  int64_t posted = 0;
};

/// A call's place in its channel.
struct Ticket {
  const Channel* channel = nullptr;
  int64_t sequence = 0;
};

/// What a rank is doing, as `diagnose` sees it.
struct RankStatus {
  struct Wait {
    std::string channel;
    std::vector<int> ranks;
    int64_t sequence = 0;
    std::string call;
    double seconds = 0;
  };

  std::map<std::string, int64_t> posted;  ///< By channel.
  std::vector<Wait> waits;
  bool has_returned = false;
  double silent_seconds = 0;  ///< The age of this status.
};

/// Returns the failure that the statuses of all ranks show, if any: a silent rank, an early return, a stall or a
/// deadlock.
std::optional<Failure> diagnose(const std::vector<RankStatus>& ranks, double timeout_seconds);

/// One rank's record of its communication, shared by all its groups. It is thread-safe.
class CallTracker {
  struct OpenWait {
    Ticket ticket;
    Call call;
    Stopwatch age{};
  };

 public:
  /// Marks the rank as waiting for a call, for as long as this object lives.
  class Waiting {
   public:
    Waiting(CallTracker& tracker, const Ticket& ticket, const Call& call);
    ~Waiting();
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;

   private:
    CallTracker& tracker_;
    std::list<OpenWait>::iterator entry_;
  };

  explicit CallTracker(std::shared_ptr<Alarm> alarm) : alarm_(std::move(alarm)) {}

  Alarm& alarm() const { return *alarm_; }
  Ticket next_ticket(const std::string& channel, const std::vector<int>& ranks);
  /// Later calls are refused.
  void note_return() { has_returned_ = true; }
  bool has_returned() const { return has_returned_; }
  RankStatus status() const;

  std::atomic<int64_t> sent_bytes = 0;
  bool checks_calls = false;
  /// The rank has unwound past a call that others had not joined.
  std::atomic<bool> has_abandoned_work = false;

 private:
  std::shared_ptr<Alarm> alarm_;
  mutable std::mutex mutex_;
  std::map<std::string, Channel> channels_;
  std::list<OpenWait> waits_;
  std::atomic<bool> has_returned_ = false;
};

}  // namespace tessera::detail
