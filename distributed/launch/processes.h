#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

// Starting, inspecting and ending processes on this machine.
namespace tessera::detail {

/// Starts this program again, with the same arguments and one more environment variable, given as NAME=VALUE. The child
/// is killed when the calling thread ends. `prepare` runs in the child before `exec`, so it must be async-signal-safe.
/// Returns -1 and sets errno on failure.
pid_t start_this_program(const std::string& variable, const std::function<void()>& prepare);

/// Puts a status from `waitpid` into words, such as "it exited with status 3".
std::string describe_exit(int status);

struct ProcessStatus {
  pid_t parent = 0;
  bool is_stopped = false;
  int64_t cpu_ticks = 0;
};

/// Returns the defaults if there is no such process.
ProcessStatus process_status(pid_t process);
std::vector<pid_t> children_of(pid_t parent);

void flush_standard_streams();
/// Ends the process without running destructors, which other threads may still depend on.
[[noreturn]] void flush_and_exit(int status);

}  // namespace tessera::detail
