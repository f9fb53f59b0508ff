#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/cpu/kernels/tile.h"

namespace tessera::detail::cpu {

/// Visits elements [begin, end) of a plan as runs of its innermost loop: `body(offsets, count)` gets the offset of the
/// run's first element in each of the first `Arrays` arrays.
template <int Arrays, class Body>
void for_each_inner_run(const LoopPlan& plan, int64_t begin, int64_t end, const Body& body) {
  if (begin == end) return;
  const int64_t length = plan.sizes[0];
  LoopPlan runs = plan;
  coarsen_loop(runs, 0, length);
  int64_t skipped = begin % length;
  for (LoopCursor cursor(runs, begin / length); begin < end; cursor.advance(), skipped = 0) {
    std::array<int64_t, Arrays> offsets{};
    for (int array = 0; array < Arrays; ++array)
      offsets[array] = cursor.offset(array) + skipped * plan.strides[array][0];
    const int64_t count = std::min(end - begin, length - skipped);
    body(offsets, count);
    begin += count;
  }
}

}  // namespace tessera::detail::cpu
