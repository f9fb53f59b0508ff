#pragma once

#include <omp.h>

#include <algorithm>
#include <cstdint>

#include "core/settings.h"

namespace tessera::detail::cpu {

/// How many threads `count` items deserve, when a thread is worth waking for `grain` of them.
inline int threads_for(int64_t count, int64_t grain) {
  if (count < 2 * grain || omp_in_parallel() != 0) return 1;
  return static_cast<int>(std::min<int64_t>(get_num_threads(), count / std::max<int64_t>(grain, 1)));
}

/// Calls `body(begin, end)` on one range per thread. The body must not throw, allocate arrays or use the context.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  const int threads = threads_for(count, grain);
  if (threads <= 1) {
    body(int64_t{0}, count);
    return;
  }
  // Always the whole team: libgomp ends the threads that a smaller one leaves out, and must start them again later.
#pragma omp parallel for num_threads(get_num_threads()) schedule(static, 1)
  for (int thread = 0; thread < threads; ++thread) body(count * thread / threads, count * (thread + 1) / threads);
}

}  // namespace tessera::detail::cpu
