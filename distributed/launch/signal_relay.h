#pragma once

#include <sys/types.h>

#include <csignal>
#include <cstdint>
#include <map>
#include <string>

namespace tessera::detail {

/// `timeout` and job launchers signal both a process and its group, so one request may arrive twice within this time.
constexpr int64_t echo_milliseconds = 100;

/// Reads a monotonic clock. It is async-signal-safe.
int64_t milliseconds_now();

/// Whether a supervisor passed this signal on. The same request may then have come directly too, at any earlier time.
/// It is async-signal-safe.
bool is_relayed(const siginfo_t& origin);

/// While it lives, it catches the signals that `dist::InterruptGuard` knows, and passes them to a supervisor's child.
///
/// The child stays in the supervisor's process group, so that it can read the terminal, and Ctrl-Z suspends both. It
/// therefore gets Ctrl-C by itself, and the relay does not repeat that. The relay cannot tell whether another signal
/// was sent to the whole group, so it marks those for `is_relayed`.
class SignalRelay {
 public:
  SignalRelay();
  ~SignalRelay();
  SignalRelay(const SignalRelay&) = delete;
  SignalRelay& operator=(const SignalRelay&) = delete;

  /// Calls `start_this_program`. The child ignores only what the program ignored, and gets any signal that is waiting.
  pid_t start_child(const std::string& variable);
  /// Passes on the signals that have arrived since the last call.
  void forward(pid_t child);
  /// Whether a signal has come that stops a run.
  bool is_asked_to_stop() const;

  /// Returns the number of a second SIGINT or SIGTERM, which must end the job at once, or 0.
  static int second_request();
  /// Whether a child that this signal has ended was meant to end: it is one of those relayed, or SIGPIPE.
  static bool is_deliberate(int number);
  /// Sleeps until a signal arrives or a child ends, or at most for this time.
  static void pause(int milliseconds);

 private:
  std::map<int, struct sigaction> previous_;
  uint64_t forwarded_ = 0;  ///< A bit for each signal's number.
};

/// Ends this process as the signal would by default, without a core dump.
[[noreturn]] void end_by_signal(int number);

}  // namespace tessera::detail
