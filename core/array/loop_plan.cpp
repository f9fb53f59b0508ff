#include "core/array/loop_plan.h"

#include "core/array/geometry.h"

namespace tessera::detail {

LoopPlan plan_loops(std::span<const Array> arrays) {
  const Shape& shape = arrays[0].shape();
  const Shape order = memory_order(shape, arrays[0].strides());
  const auto stride_of = [&](size_t array, int64_t dim) {
    return arrays[array].defined() ? arrays[array].strides()[dim] : 0;
  };

  LoopPlan plan;
  plan.numel = shape.numel();
  for (int place = shape.size() - 1; place >= 0; --place) {
    const int64_t dim = order[place];
    if (shape[dim] == 1) continue;
    const int last = plan.rank - 1;
    bool continues = last >= 0;
    for (size_t array = 0; continues && array < arrays.size(); ++array) {
      continues = stride_of(array, dim) == plan.strides[array][last] * plan.sizes[last];
    }
    if (continues) {
      plan.sizes[last] *= shape[dim];
      continue;
    }
    for (size_t array = 0; array < arrays.size(); ++array) plan.strides[array][plan.rank] = stride_of(array, dim);
    plan.sizes[plan.rank++] = shape[dim];
  }
  if (plan.rank == 0) {
    plan.sizes[plan.rank++] = 1;
    for (size_t array = 0; array < arrays.size(); ++array) plan.strides[array][0] = arrays[array].defined() ? 1 : 0;
  }
  return plan;
}

}  // namespace tessera::detail
