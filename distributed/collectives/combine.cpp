#include "distributed/collectives/combine.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/portable/element_types.h"

namespace tessera::detail {
namespace {

constexpr int64_t block_size = 1024;

template <class T, class Total>
void fold(const T* values, Total* totals, int64_t count, CollectiveReduction reduction) {
  const auto each = [&](auto merge) {
#pragma omp simd
    for (int64_t index = 0; index < count; ++index) totals[index] = merge(totals[index], convert<Total>(values[index]));
  };
  if (reduction == CollectiveReduction::max) {
    each([](Total a, Total b) { return b > a || std::isnan(b) ? b : a; });
  } else if (reduction == CollectiveReduction::min) {
    each([](Total a, Total b) { return b < a || std::isnan(b) ? b : a; });
  } else {
    each([](Total a, Total b) { return a + b; });
  }
}

}  // namespace

void combine(std::span<const std::byte* const> inputs, std::byte* output, int64_t count, DType dtype,
             CollectiveReduction reduction) {
  with_element(dtype, [&]<class T>() {
    using Total = std::conditional_t<std::is_integral_v<T>, int64_t, Wide<T>>;
    std::array<Total, block_size> totals;
    for (int64_t start = 0; start < count; start += block_size) {
      const int64_t length = std::min(block_size, count - start);
      const T* first = reinterpret_cast<const T*>(inputs.front()) + start;
#pragma omp simd
      for (int64_t index = 0; index < length; ++index) totals[index] = convert<Total>(first[index]);
      for (const std::byte* input : inputs.subspan(1)) {
        fold(reinterpret_cast<const T*>(input) + start, totals.data(), length, reduction);
      }
      if (reduction == CollectiveReduction::avg) {
#pragma omp simd
        for (int64_t index = 0; index < length; ++index) totals[index] /= static_cast<Total>(inputs.size());
      }
      T* results = reinterpret_cast<T*>(output) + start;
#pragma omp simd
      for (int64_t index = 0; index < length; ++index) results[index] = convert<T>(totals[index]);
    }
  });
}

}  // namespace tessera::detail
