#pragma once

#include <exception>
#include <functional>
#include <optional>
#include <utility>

#include "distributed/process_group.h"

namespace tessera::detail {

/// Lets all ranks of a run fail at the same point, where they can still save it together.
///
/// Work that only this rank does, such as reading a batch or calling a callback, goes through `attempt`. Its first
/// failure is held while the rank keeps making its collective calls, until `check` throws it on every rank.
class SharedFailure {
 public:
  explicit SharedFailure(dist::ProcessGroup ranks) : ranks_(std::move(ranks)) {}

  /// Starts a run, and forgets the failures of an earlier one. A collective.
  void begin();
  /// Holds what `work` throws, unless it is a CommunicationError. Returns whether it succeeded.
  bool attempt(const std::function<void()>& work);
  /// A collective. If any rank holds a failure, that rank rethrows it and the others throw its message.
  void check();
  /// Use it when the ranks can no longer communicate.
  void throw_if_held();
  /// For a rank that is handling an exception: whether all ranks are, and so can go on making collective calls. They
  /// are after `check` has thrown. After any other exception, CPU ranks wait a few seconds for each other.
  bool is_on_all_ranks();

 private:
  dist::ProcessGroup ranks_;
  /// A copy of the group, since ranks that have not failed may be in any call on the original.
  std::optional<dist::ProcessGroup> meeting_;
  std::exception_ptr held_;
  bool is_shared_ = false;
};

}  // namespace tessera::detail
