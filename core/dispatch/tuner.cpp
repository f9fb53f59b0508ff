#include "core/dispatch/tuner.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "core/dispatch/context.h"
#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

/// Less is within the noise of a timing.
constexpr double least_gain = 0.03;
constexpr int rounds = 3;
constexpr int runs_per_round = 3;
/// In seconds. The shortest covers the recording of the events, and the longest a host that was interrupted.
constexpr double shortest_delay = 2e-4;
constexpr double longest_delay = 2e-2;

}  // namespace

bool should_tune() { return context().autotune && !context().deterministic; }

size_t fastest_of(size_t candidates, std::string_view problem, const TimeCandidate& time, const KernelCache& cache) {
  if (candidates < 2) return 0;
  const std::string key = text("the fastest of {} for {}", candidates, problem);
  const std::optional<std::string> known = cache.find(key);
  for (size_t candidate = 0; known && candidate < candidates; ++candidate) {
    if (*known == std::to_string(candidate)) return candidate;
  }

  size_t fastest = 0;
  double best = HUGE_VAL;
  for (size_t candidate = 0; candidate < candidates; ++candidate) {
    const double seconds = time(candidate).value_or(HUGE_VAL);
    if (seconds >= best * (1 - least_gain)) continue;
    fastest = candidate;
    best = seconds;
  }
  if (std::isfinite(best)) cache.keep(key, std::to_string(fastest));
  return fastest;
}

std::optional<double> time_on(const Stream& stream, const std::function<void(double seconds)>& delay,
                              const std::function<bool()>& run) {
  using Clock = std::chrono::steady_clock;
  if (!run()) return std::nullopt;
  double best = HUGE_VAL;
  // The host's time for the round before. A delay that proves too short can only lengthen a timing, and the best
  // counts.
  double queueing = 0;
  for (int round = 0; round < rounds; ++round) {
    delay(std::min(shortest_delay + 2 * queueing, longest_delay));
    const Clock::time_point began = Clock::now();
    const Event start(stream);
    for (int count = 0; count < runs_per_round; ++count) run();
    const Event end(stream);
    queueing = std::chrono::duration<double>(Clock::now() - began).count();
    best = std::min(best, end.seconds_since(start) / runs_per_round);
  }
  return best;
}

}  // namespace tessera::detail
