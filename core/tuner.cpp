#include "core/tuner.h"

#include <algorithm>
#include <cmath>

#include "core/context.h"
#include "core/fail.h"

namespace tessera::detail {
namespace {

/// Less is within the noise of a timing.
constexpr double least_gain = 0.03;
constexpr int rounds = 3;
constexpr int runs_per_round = 3;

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

std::optional<double> time_on(const Stream& stream, const std::function<bool()>& run) {
  if (!run()) return std::nullopt;
  double best = HUGE_VAL;
  for (int round = 0; round < rounds; ++round) {
    const Event start(stream);
    for (int count = 0; count < runs_per_round; ++count) run();
    best = std::min(best, Event(stream).seconds_since(start) / runs_per_round);
  }
  return best;
}

}  // namespace tessera::detail
