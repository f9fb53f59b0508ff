#include "distributed/launch/relaunch.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <sstream>
#include <system_error>
#include <utility>

#include "core/errors/fail.h"
#include "distributed/health/socket_link.h"
#include "distributed/launch/job_record.h"
#include "distributed/launch/processes.h"

namespace tessera::detail {
namespace {

constexpr const char* assignment_variable = "TESSERA_COPY";

/// What a copy was started for.
struct Assignment {
  pid_t parent = 0;
  int call = 0;
  int rank = 0;
  int size = 0;
  int socket = -1;
};

std::optional<Assignment> own_assignment() {
  std::istringstream fields(current_environment(assignment_variable).value_or(""));
  Assignment own;
  fields >> own.parent >> own.call >> own.rank >> own.size >> own.socket;
  // A program that a copy starts inherits the variable.
  if (fields.fail() || own.parent != getppid()) return std::nullopt;
  return own;
}

[[noreturn]] void fail_to_start(int rank) {
  const int error = errno;
  fail("run: cannot start rank {}: {}", rank, std::generic_category().message(error));
}

pid_t start_copy(const Assignment& job) {
  const std::string variable =
      text("{}={} {} {} {} {}", assignment_variable, job.parent, job.call, job.rank, job.size, job.socket);
  const pid_t child = start_this_program(variable, [&] {
    fcntl(job.socket, F_SETFD, 0);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  });
  if (child < 0) fail_to_start(job.rank);
  return child;
}

class Copies {
 public:
  Copies() = default;
  ~Copies() {
    const Clock::time_point deadline = Clock::now() + std::chrono::seconds(5);
    while (!running_.empty()) reap(running_.begin()->first, deadline);
  }
  Copies(const Copies&) = delete;
  Copies& operator=(const Copies&) = delete;

  /// Returns this end of its connection.
  Socket start(int call, int rank, int size) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) fail_to_start(rank);
    Socket ours(ends[0]);
    const Socket theirs(ends[1]);
    running_[rank] = start_copy({getpid(), call, rank, size, theirs.descriptor()});
    return ours;
  }

  /// Kills the copy if it is still there at the deadline, and says how it ended.
  std::string reap(int rank, Clock::time_point deadline) {
    const pid_t process = running_.extract(rank).mapped();
    int status = 0;
    bool has_killed = false;
    while (waitpid(process, &status, WNOHANG) == 0) {
      if (Clock::now() > deadline && !std::exchange(has_killed, true)) {
        if (process_status(process).is_stopped) record_outside_cause();
        kill(process, SIGKILL);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    if (!has_killed && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) record_outside_cause();
    return describe_exit(status);
  }

 private:
  std::map<int, pid_t> running_;
};

[[noreturn]] void run_as_copy(const Assignment& own, const ProcessRank& rank) {
  fcntl(own.socket, F_SETFD, FD_CLOEXEC);
  std::map<int, Socket> sockets;
  sockets.emplace(0, Socket(own.socket));
  int status = EXIT_SUCCESS;
  try {
    rank(link_over(own.rank, own.size, std::move(sockets)), {});
  } catch (...) {
    status = EXIT_FAILURE;  // Rank 0 throws the same.
  }
  flush_and_exit(status);
}

}  // namespace

bool is_copy() { return own_assignment().has_value(); }

void run_in_copies(int size, const ProcessRank& rank) {
  static std::atomic<int> calls = 0;
  const int call = calls++;
  if (const auto own = own_assignment()) {
    if (call == own->call) run_as_copy(*own, rank);
    return;
  }
  Copies copies;
  std::map<int, Socket> sockets;
  for (int other = 1; other < size; ++other) sockets.emplace(other, copies.start(call, other, size));
  rank(link_over(0, size, std::move(sockets)),
       [&](int other) { return copies.reap(other, Clock::now() + std::chrono::seconds(5)); });
}

}  // namespace tessera::detail
