#pragma once

#include <functional>
#include <map>
#include <string>

#include "core/error.h"

// Restarts. The process that the user started becomes the *supervisor*, and runs no rank. It starts the program again
// from `main`, as its child, once for each *attempt*. An attempt is in one of four phases, which it notes in the job's
// record (job_record.h):
//
//   starting  Its ranks have not begun. It hangs if it uses no CPU time for the time-out.
//   running   It hangs if none of its processes has a heartbeat for the time-out.
//   failed    The job threw an exception that a restart may cure. The attempt has recorded it, and exits.
//   returned  The job has returned, or thrown an exception that is not retried, and the program goes on in the attempt.
//             Only SIGKILL or SIGSTOP still leads to a restart. Otherwise the supervisor ends as the attempt does.
//
// Invariants:
// - Every process of an attempt has ended before the next attempt starts, so no two write a folder or hold a GPU.
// - Each process dies with its parent, so none outlives the supervisor.
// - Nothing restarts after a signal that asks the job to stop.
namespace tessera::detail {

/// A failure that a restart would not cure. An InputError counts as one too.
class FinalError : public Error {
 public:
  using Error::Error;
};

struct SupervisorOptions {
  int max_restarts = 0;
  double timeout_seconds = 0;
  std::map<std::string, std::string> notes{};  ///< The job's first notes.
};

/// Runs `job` in an attempt, and returns only there. In the supervisor it ends the process, or throws the failure of a
/// last attempt that could not throw its own. With no restarts allowed, it just calls `job`.
void run_with_restarts(const SupervisorOptions& options, const std::function<void()>& job);

/// `job` calls this when its ranks begin.
void note_ranks_begin();

}  // namespace tessera::detail
