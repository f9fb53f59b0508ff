#pragma once

#include <span>

#include "distributed/collectives/call.h"

namespace tessera::detail {

/// Reduces `count` elements of host memory, one input for each rank, in rank order and in the dtype's compute type.
/// NaN wins in `max` and `min`. The output may be one of the inputs.
void combine(std::span<const std::byte* const> inputs, std::byte* output, int64_t count, DType dtype,
             CollectiveReduction reduction);

}  // namespace tessera::detail
