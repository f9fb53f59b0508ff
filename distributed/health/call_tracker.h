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

namespace tessera::detail {

using Clock = std::chrono::steady_clock;

/// Measures a time-out. It leaves out the time for which this process was stopped, as by Ctrl-Z or a scheduler's
/// suspension, since nobody could be heard then. Such a stop shows as a long gap between two readings of any stopwatch,
/// so whoever waits for a time-out must read one at least ten times a second.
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

/// What a rank is doing, for whoever judges the job.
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

/// The failure that the statuses of all ranks show, if any: silence, an early return, a stall or a deadlock.
std::optional<Failure> diagnose(const std::vector<RankStatus>& ranks, double timeout_seconds);

/// One rank's record of its communication, shared by all its groups. Waits have no clock of their own: a judge reads
/// every rank's status, and so can blame the rank at the end of a chain of waits. Thread-safe.
class CallTracker {
  struct OpenWait {
    Ticket ticket;
    Call call;
    Stopwatch age{};
  };

 public:
  /// Shows in the status for its lifetime.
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
