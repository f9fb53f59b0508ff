#pragma once

#include <array>
#include <cstdint>

#include "core/array/loop_plan.h"

// Kernels that take any strides and dtypes work on tiles that fit the L1 cache. An operand that is not already dense
// and of the compute type is converted into a buffer, so each computation needs only one contiguous loop.
namespace tessera::detail::cpu {

inline constexpr int64_t tile_elements = 1024;
/// The least work that repays waking a thread, for a cheap pass over memory.
inline constexpr int64_t elements_per_thread = 16384;

struct TileSize {
  int64_t rows = 1;
  int64_t columns = 1;
  friend bool operator==(const TileSize&, const TileSize&) = default;
};

/// In elements.
struct TileStrides {
  int64_t row = 0;
  int64_t column = 1;
};

using CopyTile = void (*)(void* out, TileStrides out_strides, const void* source, TileStrides source_strides,
                          TileSize size);

/// The two dtypes are equal, which keeps every bit, or one of them is f32, f64 or i64.
CopyTile tile_copier(DType out, DType source);

/// Steps through the iterations of a plan in order, keeping each array's offset.
class LoopCursor {
 public:
  LoopCursor(const LoopPlan& plan, int64_t iteration) : plan_(plan) {
    for (int loop = 0; loop < plan.rank && iteration != 0; ++loop) {
      move(loop, iteration % plan.sizes[loop]);
      iteration /= plan.sizes[loop];
    }
  }

  int64_t index(int loop) const { return indices_[loop]; }
  int64_t offset(int array) const { return offsets_[array]; }

  void advance() {
    for (int loop = 0; loop < plan_.rank; ++loop) {
      if (indices_[loop] + 1 < plan_.sizes[loop]) {
        move(loop, 1);
        return;
      }
      move(loop, -indices_[loop]);
    }
  }

 private:
  void move(int loop, int64_t steps) {
    indices_[loop] += steps;
    for (int array = 0; array < LoopPlan::max_arrays; ++array) offsets_[array] += steps * plan_.strides[array][loop];
  }

  const LoopPlan& plan_;
  std::array<int64_t, Shape::max_rank> indices_{};
  std::array<int64_t, LoopPlan::max_arrays> offsets_{};
};

constexpr int64_t ceil_div(int64_t count, int64_t divisor) { return (count + divisor - 1) / divisor; }

/// Makes a loop advance by `step` of its former iterations, the last of which may be incomplete.
inline void coarsen_loop(LoopPlan& plan, int loop, int64_t step) {
  plan.numel /= plan.sizes[loop];
  plan.sizes[loop] = ceil_div(plan.sizes[loop], step);
  plan.numel *= plan.sizes[loop];
  for (auto& strides : plan.strides) strides[loop] *= step;
}

}  // namespace tessera::detail::cpu
