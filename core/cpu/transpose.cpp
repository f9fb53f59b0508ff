#include "core/cpu/transpose.h"

namespace tessera::detail::cpu {

// A ragged edge is covered by moving the last block back, so that it overlaps the one before.
template <class S>
void transpose(Wide<S>* out, int64_t out_stride, const S* source, int64_t source_stride, int64_t rows,
               int64_t columns) {
  using T = Wide<S>;
  constexpr int64_t group = group_lanes<T>;
  if (columns < group) {
    for (int64_t j = 0; j < columns; ++j) {
      for (int64_t i = 0; i < rows; ++i) out[j * out_stride + i] = source[i * source_stride + j];
    }
    return;
  }
  const LaneRows<T> offsets = lane_rows<T>(0, rows, source_stride);
  const auto transpose_blocks = [&](auto height) {
    for (int64_t i = 0; i < rows; i += height) {
      const int64_t top = std::min<int64_t>(i, rows - height);
      for (int64_t j = 0; j < columns; j += group) {
        const int64_t left = std::min(j, columns - group);
        const Columns<T> block = load_columns(source + top * source_stride + left, offsets);
#pragma GCC unroll 4
        for (int k = 0; k < group; ++k) store(out + (left + k) * out_stride + top, block.vectors[k], height);
      }
    }
  };
  if (rows < lanes<T>) return transpose_blocks(rows);
  transpose_blocks(std::integral_constant<int64_t, lanes<T>>{});
}

template void transpose(float*, int64_t, const Half*, int64_t, int64_t, int64_t);
template void transpose(float*, int64_t, const BFloat16*, int64_t, int64_t, int64_t);
template void transpose(float*, int64_t, const float*, int64_t, int64_t, int64_t);
template void transpose(double*, int64_t, const double*, int64_t, int64_t, int64_t);

}  // namespace tessera::detail::cpu
