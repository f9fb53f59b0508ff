#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/dispatch/launch.h"
#include "distributed/collectives/call.h"
#include "distributed/health/call_tracker.h"

namespace tessera::detail {

/// A posted call. One that is dropped unfinished may still run, so its backend keeps the arrays alive.
class Request {
 public:
  virtual ~Request() = default;

  /// Returns true once later work on the current stream will see the result, and false if the deadline passes or the
  /// alarm rings first.
  virtual bool wait(Clock::time_point deadline) = 0;
};

/// The operands of a launch of an op::Collective, which a request keeps alive.
std::vector<Array> operands_of(const Launch& work);

struct CollectiveState {
  // Set when the collective is enqueued.
  Ticket ticket;
  std::unique_ptr<Request> request;
  /// For a recorded collective: the call that the current replay has started.
  std::shared_ptr<dist::Work> replayed;
};

/// Who is in a group.
struct Membership {
  std::string name = "world";  ///< The same on all members, and unique in the job.
  std::vector<int> ranks;      ///< In the world.
  int rank = 0;                ///< In the group.
  Device device;
  std::shared_ptr<CallTracker> tracker;

  static Membership of_world(int rank, int size, Device device, std::shared_ptr<CallTracker> tracker);
};

/// One rank's end of a group: what a backend implements. This class itself moves nothing, which serves a group of one.
class Communicator : public CollectiveGroup {
 public:
  explicit Communicator(Membership members) : members_(std::move(members)) {}

  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  const Membership& members() const { return members_; }
  int rank() const { return members_.rank; }
  int size() const { return static_cast<int>(members_.ranks.size()); }
  CallTracker& tracker() const { return *members_.tracker; }

  const std::string& name() const final { return members_.name; }
  void enqueue(const op::Collective& collective, const Launch& work) final;
  void start(const op::Collective& collective) final;
  void wait(const op::Collective& collective) final;

  /// Where the backend needs its arrays. Others are staged.
  virtual Device buffer_device() const { return members_.device; }
  /// Whether `post` names mismatched calls by itself.
  virtual bool compares_calls() const { return false; }
  /// Starts the call after the work on the launch's stream, without waiting for any other rank. Null if it is over.
  virtual std::unique_ptr<Request> post(const Call& call, const Ticket& ticket, const Launch& work);
  /// All of `members`, two or more, call this, and are known to have arrived.
  virtual std::shared_ptr<Communicator> open_subgroup(Membership members);
  /// On the world, once the job has ended on all ranks.
  virtual void close() {}

  /// Where this rank stands among those of the call's channel.
  int place_in_channel(const CollectiveCall& call) const;
  Ticket next_ticket(const CollectiveCall& call) const;
  /// In the checking mode, where a call takes several tickets: how many calls have been checked before this one.
  int64_t next_checked_call() { return checked_calls_++; }
  /// For the subgroup of these members, which this rank is about to join.
  Membership next_subgroup(const std::vector<int>& ranks);

 private:
  Membership members_;
  int subgroups_ = 0;
  int64_t checked_calls_ = 0;
};

}  // namespace tessera::detail
