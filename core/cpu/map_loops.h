#pragma once

#include <array>
#include <cstdint>

#include "core/ops.h"

namespace tessera::detail::cpu {

using MapOperands = std::array<const void*, op::Map::max_operands>;

/// Applies a function to contiguous elements of the compute type. `out` may be exactly one of the operands.
using MapLoop = void (*)(void* out, const MapOperands& operands, int64_t count);

/// Throws if the function is not defined for `compute`.
MapLoop map_loop(Fn fn, DType compute);

}  // namespace tessera::detail::cpu
