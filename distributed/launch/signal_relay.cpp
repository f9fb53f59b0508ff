#include "distributed/launch/signal_relay.h"

#include <poll.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <ctime>

#include "distributed/launch/processes.h"

namespace tessera::detail {
namespace {

constexpr std::array relayed_signals = {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU};
constexpr int relay_mark = 0x7e55;
/// A shell reports an end by a signal as this plus the signal's number.
constexpr int signal_status_base = 128;

struct ArrivedSignals {
  std::atomic<uint64_t> numbers = 0;       ///< A bit for each signal that has not been handled.
  std::atomic<bool> child_has_it = false;  ///< The first request went to the terminal's whole foreground group.
  std::atomic<int64_t> request_time = 0;
  std::atomic<int> second_request = 0;
};

constinit ArrivedSignals arrived;

constexpr uint64_t bit_of(int number) { return uint64_t{1} << static_cast<unsigned>(number); }
constexpr bool is_request(int number) { return number == SIGINT || number == SIGTERM; }

void note_arrival(int number, siginfo_t* origin, void* /*context*/) {
  if (is_request(number)) {
    const int64_t now = milliseconds_now();
    if (int64_t first_time = 0; !arrived.request_time.compare_exchange_strong(first_time, now)) {
      if (now - first_time > echo_milliseconds) arrived.second_request = number;
      return;
    }
    arrived.child_has_it = origin->si_code == SI_KERNEL;
  }
  arrived.numbers |= bit_of(number);
}

void only_wake(int /*number*/, siginfo_t* /*origin*/, void* /*context*/) {}

}  // namespace

int64_t milliseconds_now() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (now.tv_sec * 1000) + (now.tv_nsec / 1'000'000);
}

bool is_relayed(const siginfo_t& origin) {
  return origin.si_code == SI_QUEUE && origin.si_value.sival_int == relay_mark;
}

SignalRelay::SignalRelay() {
  arrived.numbers = 0;
  arrived.request_time = 0;
  arrived.second_request = 0;
  const auto handle = [&](int number, void (*handler)(int, siginfo_t*, void*)) {
    struct sigaction action{};
    action.sa_sigaction = handler;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    sigemptyset(&action.sa_mask);
    sigaction(number, &action, &previous_[number]);
  };
  for (const int number : relayed_signals) handle(number, note_arrival);
  // If SIGCHLD were ignored, a child's status would be lost.
  handle(SIGCHLD, only_wake);
  handle(SIGPIPE, only_wake);
}

SignalRelay::~SignalRelay() {
  for (const auto& [number, action] : previous_) sigaction(number, &action, nullptr);
}

pid_t SignalRelay::start_child(const std::string& variable) {
  // Until the child has dropped this process's handlers, they would swallow its signals.
  sigset_t all;
  sigset_t usual;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &usual);
  const pid_t child = start_this_program(variable, [&] {
    for (const auto& [number, action] : previous_)
      std::signal(number, action.sa_handler == SIG_IGN ? SIG_IGN : SIG_DFL);
    pthread_sigmask(SIG_SETMASK, &usual, nullptr);
  });
  const int error = errno;
  pthread_sigmask(SIG_SETMASK, &usual, nullptr);
  // The terminal could not reach a child that did not exist yet.
  arrived.child_has_it = false;
  if (child > 0) forward(child);
  errno = error;
  return child;
}

void SignalRelay::forward(pid_t child) {
  const uint64_t numbers = arrived.numbers.exchange(0);
  forwarded_ |= numbers;
  for (const int number : relayed_signals) {
    if ((numbers & bit_of(number)) == 0) continue;
    if (!is_request(number) || !arrived.child_has_it) sigqueue(child, number, {.sival_int = relay_mark});
    // A child that is stopped could not save.
    if (is_request(number)) kill(child, SIGCONT);
  }
}

bool SignalRelay::is_asked_to_stop() const {
  return std::ranges::any_of(relayed_signals, [&](int number) {
    // `nohup` ignores SIGHUP, and a program may have its own use for the others.
    const bool stops = is_request(number) || previous_.at(number).sa_handler == SIG_DFL;
    return stops && ((forwarded_ | arrived.numbers) & bit_of(number)) != 0;
  });
}

int SignalRelay::second_request() { return arrived.second_request; }

bool SignalRelay::is_deliberate(int number) {
  return number == SIGPIPE || std::ranges::count(relayed_signals, number) > 0;
}

void SignalRelay::pause(int milliseconds) { poll(nullptr, 0, milliseconds); }

void end_by_signal(int number) {
  // It would replace the child's core dump.
  prctl(PR_SET_DUMPABLE, 0);
  std::signal(number, SIG_DFL);
  std::raise(number);
  // The first process of a container survives that.
  std::_Exit(signal_status_base + number);
}

}  // namespace tessera::detail
