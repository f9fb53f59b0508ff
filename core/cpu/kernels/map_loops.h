#pragma once

#include <array>
#include <cstdint>

#include "core/ops/ops.h"

namespace tessera::detail::cpu {

using MapOperands = std::array<const void*, op::Map::max_operands>;

/// Applies a function to contiguous elements of the compute type. An element's result does not depend on its place, so
/// however work is divided or fused, it gives the same bits.
class MapLoop {
 public:
  using Function = void (*)(void* out, const MapOperands& operands, int64_t count);

  MapLoop() = default;
  /// Throws if the function is not defined for `compute`.
  MapLoop(Fn fn, DType compute);

  explicit operator bool() const { return function_ != nullptr; }
  /// `out` may be exactly one of the operands.
  void operator()(void* out, const MapOperands& operands, int64_t count) const;

 private:
  Function function_ = nullptr;
  int operands_ = 0;
  int64_t element_bytes_ = 0;
};

/// Writes a constant operand as one element of the compute type.
void store_constant(void* element, DType compute, Scalar value);

}  // namespace tessera::detail::cpu
