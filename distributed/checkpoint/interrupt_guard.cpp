#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <ctime>
#include <mutex>

#include "distributed/checkpoint.h"

namespace tessera::dist {
namespace {

constexpr std::array<int, 2> stop_signals{SIGINT, SIGTERM};
/// `timeout` and job launchers signal both a process and its group, so one request may arrive twice within this time.
constexpr int64_t echo_milliseconds = 100;

/// Signals belong to the process, so ranks that are threads share this.
struct Interrupts {
  std::atomic<int> signal = 0;
  std::atomic<int64_t> first_time = 0;
  std::mutex mutex;
  int guards = 0;
  std::array<struct sigaction, stop_signals.size()> previous{};
};

constinit Interrupts interrupts;

int64_t milliseconds_now() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (now.tv_sec * 1000) + (now.tv_nsec / 1'000'000);
}

void note_signal(int number, siginfo_t* origin, void* /*context*/) {
  const int64_t now = milliseconds_now();
  if (int64_t first_time = 0; interrupts.first_time.compare_exchange_strong(first_time, now)) {
    interrupts.signal = number;
  } else if (now - first_time > echo_milliseconds || origin->si_pid == getpid()) {
    std::signal(number, SIG_DFL);
    std::raise(number);
  }
}

}  // namespace

InterruptGuard::InterruptGuard() {
  const std::lock_guard lock(interrupts.mutex);
  if (interrupts.guards++ > 0) return;
  interrupts.signal = 0;
  interrupts.first_time = 0;
  struct sigaction action{};
  action.sa_sigaction = note_signal;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigemptyset(&action.sa_mask);
  for (size_t index = 0; index < stop_signals.size(); ++index) {
    sigaction(stop_signals[index], &action, &interrupts.previous[index]);
  }
}

InterruptGuard::~InterruptGuard() {
  const std::lock_guard lock(interrupts.mutex);
  if (--interrupts.guards > 0) return;
  for (size_t index = 0; index < stop_signals.size(); ++index) {
    sigaction(stop_signals[index], &interrupts.previous[index], nullptr);
  }
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): the flag means nothing without a guard.
int InterruptGuard::received(const ProcessGroup& group) const {
  for (const std::string& number : group.all_gather_bytes(std::to_string(interrupts.signal))) {
    if (number != "0") return std::stoi(number);
  }
  return 0;
}

}  // namespace tessera::dist
