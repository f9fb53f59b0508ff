#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <mutex>
#include <optional>
#include <utility>

#include "distributed/checkpoint.h"
#include "distributed/launch/signal_relay.h"

namespace tessera::dist {
namespace {

enum class Role : uint8_t {
  request,       ///< Asks to stop. A second request ends the process.
  warning,       ///< Says that the terminal or the job's time is going. It may repeat, and a request may follow it.
  failed_write,  ///< Would end the process where the write could just fail.
};

struct GuardedSignal {
  int number;
  Role role;
};

constexpr std::array<GuardedSignal, 8> guarded{{{SIGINT, Role::request},
                                                {SIGTERM, Role::request},
                                                {SIGHUP, Role::warning},
                                                {SIGUSR1, Role::warning},
                                                {SIGUSR2, Role::warning},
                                                {SIGXCPU, Role::warning},
                                                {SIGPIPE, Role::failed_write},
                                                {SIGXFSZ, Role::failed_write}}};

/// Signals belong to the process, so ranks that are threads share this.
struct Interrupts {
  std::atomic<int> signal = 0;
  std::atomic<int64_t> first_time = 0;  ///< Of the first request.
  std::mutex mutex;
  int guards = 0;
  std::array<std::optional<struct sigaction>, guarded.size()> previous{};  ///< Unset for a signal that is left alone.
};

constinit Interrupts interrupts;

void note_warning(int number, siginfo_t* /*origin*/, void* /*context*/) {
  int none = 0;
  interrupts.signal.compare_exchange_strong(none, number);
}

/// Unlike SIG_IGN, a handler is not inherited by the programs that this one starts.
void do_nothing(int /*number*/, siginfo_t* /*origin*/, void* /*context*/) {}

void note_request(int number, siginfo_t* origin, void* /*context*/) {
  const int64_t now = detail::milliseconds_now();
  if (int64_t first_time = 0; interrupts.first_time.compare_exchange_strong(first_time, now)) {
    interrupts.signal = number;
  } else if (!detail::is_relayed(*origin) &&
             (now - first_time > detail::echo_milliseconds || origin->si_pid == getpid())) {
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
  for (size_t index = 0; index < guarded.size(); ++index) {
    const auto [number, role] = guarded[index];
    struct sigaction previous{};
    sigaction(number, nullptr, &previous);
    // `nohup` ignores SIGHUP, and a program may have its own use for the others.
    if (role != Role::request && previous.sa_handler != SIG_DFL) continue;
    struct sigaction action{};
    action.sa_sigaction = role == Role::request ? note_request : note_warning;
    if (role == Role::failed_write) action.sa_sigaction = do_nothing;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    sigemptyset(&action.sa_mask);
    sigaction(number, &action, nullptr);
    interrupts.previous[index] = previous;
  }
}

InterruptGuard::~InterruptGuard() {
  const std::lock_guard lock(interrupts.mutex);
  if (--interrupts.guards > 0) return;
  for (size_t index = 0; index < guarded.size(); ++index) {
    const std::optional<struct sigaction> previous = std::exchange(interrupts.previous[index], std::nullopt);
    if (previous) sigaction(guarded[index].number, &*previous, nullptr);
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
