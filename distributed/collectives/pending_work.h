#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "distributed/collectives/communicator.h"

namespace tessera::detail {

/// A call from its launch until it is waited for: everything about it that is the same on all backends.
class PendingWork {
 public:
  /// `input` or `output` is undefined where this rank has none. The group has two or more members.
  PendingWork(std::shared_ptr<Communicator> group, const CollectiveCall& call, Array input, Array output);

  void wait();
  /// False if the deadline passes or the job fails first.
  bool wait_until(Clock::time_point deadline);
  /// For a handle's destructor. Throws only where that is safe.
  void drop();
  /// The handle has moved, so it may now be in a container, whose destructor must not throw.
  void note_stored() { is_stored_ = true; }

  /// Calls `note` when a wait has succeeded.
  void after_waiting(std::function<void()> note) { after_waiting_ = std::move(note); }

  /// For the checking mode: `heading` carries the sender's description of this message, into `text` on the receiver.
  void follow(std::unique_ptr<PendingWork> heading, Array text);

 private:
  bool finish(Clock::time_point deadline);
  void compare_heading() const;

  std::shared_ptr<Communicator> group_;
  Call call_;
  Array input_;
  Array output_;
  Array destination_;                                                             ///< Where a staged output belongs.
  std::shared_ptr<CollectiveState> state_ = std::make_shared<CollectiveState>();  ///< An observer may keep it too.
  std::unique_ptr<PendingWork> heading_;
  Array heading_text_;
  std::function<void()> after_waiting_;
  int exceptions_at_start_ = std::uncaught_exceptions();
  bool is_stored_ = false;
};

/// Starts a call, after comparing it with the other ranks' in the checking mode. The group has two or more members.
std::unique_ptr<PendingWork> start_call(const std::shared_ptr<Communicator>& group, const CollectiveCall& call,
                                        const Array& input, const Array& output);

/// Likewise, for a call of the user's: it counts the bytes sent, and hides its steps from a recording.
std::unique_ptr<PendingWork> start_counted_call(const std::shared_ptr<Communicator>& group, const CollectiveCall& call,
                                                const Array& input, const Array& output);

/// Every member's bytes, through the group's own `all_gather`. `name` is for messages.
std::vector<std::string> gather_bytes(const std::shared_ptr<Communicator>& group, const char* name,
                                      const std::string& bytes);

}  // namespace tessera::detail
