#pragma once

#include <functional>
#include <string_view>

#include "core/dispatch/kernel_cache.h"
#include "core/stream.h"

namespace tessera::detail {

/// Whether to time kernels now: the user has asked for it, and results need not be the same in every run.
bool should_tune();

/// Returns how long a candidate takes, or nothing if it cannot do the job.
using TimeCandidate = std::function<std::optional<double>(size_t candidate)>;

/// The fastest of candidates that are listed by promise, from the cache or else by timing them. One must be clearly
/// faster to displace an earlier one. `problem` names the device, the library's version and the arguments.
size_t fastest_of(size_t candidates, std::string_view problem, const TimeCandidate& time, const KernelCache& cache);

/// The best of a few timings of work on the stream, after one run to warm up. `run` returns false if it cannot be done.
/// `delay` keeps the stream busy for some seconds while the runs are queued. On an idle stream, small kernels would
/// finish as fast as the host queues them, and the timing would be the host's.
std::optional<double> time_on(const Stream& stream, const std::function<void(double seconds)>& delay,
                              const std::function<bool()>& run);

}  // namespace tessera::detail
