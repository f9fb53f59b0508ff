#pragma once

#include <array>
#include <cstdint>

#include "core/array/geometry.h"
#include "core/array/loop_plan.h"
#include "core/dispatch/launch.h"
#include "core/ops/ops.h"
#include "core/portable/element.h"
#include "core/portable/error_word.h"

namespace tessera::detail {

/// The dimension that Gather reads, or ScatterAdd writes, by index.
struct IndexedAxis {
  int64_t size;
  int64_t stride;
  const char* subject;
  ErrorWord* errors;

  /// Reports the index if it is out of range.
  TESSERA_HOST_DEVICE bool admits(int64_t index) const {
    if (index >= 0 && index < size) return true;
    report_bad_index(errors, subject, index, size);
    return false;
  }
};

/// Loops over three arrays: the one visited in order, the index, and the table, without its indexed dimension.
struct IndexedLoops {
  static constexpr int visited = 0;
  static constexpr int index = 1;
  static constexpr int table = 2;

  LoopPlan plan;
  IndexedAxis axis;

  /// Whether the innermost loop covers adjacent elements of a slice that one index selects.
  bool moves_slices() const {
    return plan.strides[visited][0] == 1 && plan.strides[index][0] == 0 && plan.strides[table][0] == 1;
  }
};

template <class Indexing>
IndexedLoops plan_indexing(const Indexing& args, const Launch& work, const Array& visited, const Array& table) {
  const int dim = args.dim;
  const std::array<Array, 3> arrays{
      visited, args.index, table.as_strided(visited.shape(), with_size(table.strides(), dim, 0), table.offset())};
  return {plan_loops(arrays), {table.size(dim), table.stride(dim), args.subject, work.errors}};
}

/// The values of op::Arange.
class Progression {
 public:
  explicit Progression(const op::Arange& range)
      : exact_(range.start.dtype() != DType::f64 && range.step.dtype() != DType::f64),
        start_(range.start.to<double>()),
        step_(range.step.to<double>()),
        exact_start_(exact_ ? static_cast<uint64_t>(range.start.to<int64_t>()) : 0),
        exact_step_(exact_ ? static_cast<uint64_t>(range.step.to<int64_t>()) : 0) {}

  TESSERA_HOST_DEVICE void store(void* data, DType dtype, int64_t i) const {
    if (exact_) {
      store_as(data, dtype, i, static_cast<int64_t>(exact_start_ + static_cast<uint64_t>(i) * exact_step_));
    } else {
      store_as(data, dtype, i, start_ + static_cast<double>(i) * step_);
    }
  }

 private:
  bool exact_;
  double start_;
  double step_;
  // Unsigned, because the product may wrap even though the sum fits.
  uint64_t exact_start_;
  uint64_t exact_step_;
};

}  // namespace tessera::detail
