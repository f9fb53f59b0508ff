#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/loop_plan.h"

namespace tessera::detail::cpu {

/// Visits elements [begin, end) of a plan as runs of its innermost loop: `body(offsets, count)` gets the offset of the
/// run's first element in each of the first `Arrays` arrays.
template <int Arrays, class Body>
void for_each_inner_run(const LoopPlan& plan, int64_t begin, int64_t end, const Body& body) {
  std::array<int64_t, Shape::max_rank> position{};
  std::array<int64_t, Arrays> offsets{};
  const auto move = [&](int loop, int64_t steps) {
    position[loop] += steps;
    for (int array = 0; array < Arrays; ++array) offsets[array] += steps * plan.strides[array][loop];
  };
  int64_t rest = begin;
  for (int loop = 0; rest != 0; rest /= plan.sizes[loop++]) move(loop, rest % plan.sizes[loop]);

  while (begin < end) {
    const int64_t count = std::min(end - begin, plan.sizes[0] - position[0]);
    body(offsets, count);
    begin += count;
    move(0, count);
    for (int loop = 0; loop + 1 < plan.rank && position[loop] == plan.sizes[loop]; ++loop) {
      move(loop, -plan.sizes[loop]);
      move(loop + 1, 1);
    }
  }
}

}  // namespace tessera::detail::cpu
