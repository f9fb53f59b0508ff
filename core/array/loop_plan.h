#pragma once

#include <cstdint>
#include <span>

#include "core/array/array.h"

namespace tessera::detail {

/// The fewest nested loops that visit arrays of one shape together. Plain data, so it can be a kernel argument.
/// Loop 0 is the innermost; there is always at least one.
struct LoopPlan {
  static constexpr int max_arrays = 8;

  int rank = 0;
  int64_t numel = 0;
  int64_t sizes[Shape::max_rank] = {};
  int64_t strides[max_arrays][Shape::max_rank] = {};  ///< In elements; all zero for an undefined array.
};

/// Orders the loops by the strides of `arrays[0]`, drops those of size 1 and merges those that every array allows.
LoopPlan plan_loops(std::span<const Array> arrays);

}  // namespace tessera::detail
