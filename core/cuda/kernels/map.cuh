#pragma once

#include "core/cuda/kernels/offsets.cuh"
#include "core/dispatch/launch.h"
#include "core/ops/map.h"

namespace tessera::detail::cuda {

/// The operands of an op::Map that computes in T. In its plan, array 0 is the output and array i + 1 is operand i.
template <class T>
struct MapOperands {
  struct Input {
    const void* data;  ///< Null for a constant.
    T constant;
    DType dtype;
    bool repeats;  ///< Its innermost stride is 0.
  };

  /// Starts `skipped` steps into the innermost loop.
  MapOperands(const op::Map& map, const LoopPlan& plan, int64_t skipped = 0)
      : out(address(map.out, skipped * plan.strides[0][0])), out_dtype(map.out.dtype()) {
    for (int i = 0; i < info(map.fn).operands; ++i) {
      const int64_t stride = plan.strides[i + 1][0];
      const op::MapOperand& operand = *map.operands()[i];
      if (operand.array.defined()) {
        inputs[i] = {address(operand.array, skipped * stride), 0, operand.array.dtype(), stride == 0};
      } else {
        inputs[i].constant = operand.constant.to<T>();
      }
    }
  }

  static void* address(const Array& array, int64_t offset) {
    return array.data<char>() + offset * static_cast<int64_t>(element_size(array.dtype()));
  }

  void* out;
  DType out_dtype;
  Input inputs[op::Map::max_operands] = {};
};

/// Runs as much of the map as the vectorised kernels can, and returns how many elements that was: all, none, or for a
/// plan of one loop all but the last few.
int64_t map_packed(const op::Map& map, const Launch& work, const LoopPlan& plan);

}  // namespace tessera::detail::cuda
