#pragma once

#include <span>

#include "core/cpu/gemm/gemm.h"
#include "core/cpu/simd_wide.h"
#include "core/cpu/transpose.h"

// Copies the operands of a product into the order in which its kernel reads them, and widens 16-bit values on the way.
namespace tessera::detail::cpu {

/// Copies rows, and pads each with zeros to whole vectors.
template <class T>
void pack_rows(Matrix<T> matrix, int64_t rows, int64_t columns, Wide<T>* out, int64_t out_stride) {
  for (int64_t row = 0; row < rows; ++row, out += out_stride) {
    const T* source = matrix.from(row, 0).data;
    for_each_vector<Wide<T>>(columns, [=](int64_t i, auto width) { store(out + i, load_wide(source + i, width)); });
  }
}

/// For a matrix with contiguous columns, lays the `Height` rows from each of the ascending `tops` out as a strip of
/// [columns, Height]. Rows past the last are zeros.
template <int64_t Height, class T>
void pack_strips(Matrix<T> matrix, int64_t rows, int64_t columns, std::span<const int64_t> tops, Wide<T>* out,
                 int64_t strip_stride) {
  using Sum = Wide<T>;
  const auto copy = [&](const auto& read) __attribute__((always_inline)) {
    for (int64_t column = 0; column < columns; ++column, matrix.data += matrix.column_stride, out += Height) {
      Sum* strip = out;
      for (const int64_t top : tops) {
        for (int64_t i = 0; i < Height; i += lanes<Sum>) store(strip + i, read(top + i));
        strip += strip_stride;
      }
    }
  };
  if (tops.back() + Height <= rows) return copy([&](int64_t row) { return load_wide(matrix.data + row); });
  copy([&](int64_t row) { return load_wide(matrix.data + row, std::clamp<int64_t>(rows - row, 0, lanes<Sum>)); });
}

/// Lays a matrix with contiguous rows out as panels of [depth, Width], and pads the last with zeros.
template <int64_t Width, class T>
void pack_panels(Matrix<T> matrix, int64_t depth, int64_t columns, Wide<T>* out, int64_t panel_stride) {
  using Sum = Wide<T>;
  static_assert(Width % lanes<Sum> == 0);
  // As many rows as an L1 cache has ways, so that no stride makes them evict each other.
  constexpr int64_t rows_at_once = 8;
  for (int64_t first = 0; first < depth; first += rows_at_once) {
    const int64_t rows = std::min(rows_at_once, depth - first);
    Sum* panel = out + first * Width;
    for (int64_t left = 0; left < columns; left += Width, panel += panel_stride) {
      const auto copy = [&](auto row_count, auto width) __attribute__((always_inline)) {
        const T* source = matrix.data + first * matrix.row_stride + left;
        for (int64_t row = 0; row < row_count; ++row, source += matrix.row_stride) {
          for (int64_t i = 0; i < Width; i += lanes<Sum>)
            store(panel + row * Width + i, load_wide(source + i, std::clamp<int64_t>(width - i, 0, lanes<Sum>)));
        }
      };
      if (rows == rows_at_once && left + Width <= columns) {
        copy(std::integral_constant<int64_t, rows_at_once>{}, std::integral_constant<int64_t, Width>{});
      } else {
        copy(rows, columns - left);
      }
    }
  }
}

/// As `pack_panels`, for a matrix with contiguous columns. The padding repeats the last column.
template <int64_t Width, class T>
void pack_panels_transposing(Matrix<T> matrix, int64_t depth, int64_t columns, Wide<T>* out, int64_t panel_stride) {
  using Sum = Wide<T>;
  constexpr int group = group_lanes<Sum>;
  for (int64_t left = 0; left < (columns + Width - 1) / Width * Width; left += lanes<Sum>) {
    const LaneRows<Sum> starts = lane_rows<Sum>(left, columns, matrix.column_stride);
    Sum* target = out + left / Width * panel_stride + left % Width;
    int64_t k = 0;
    for (; k + group <= depth; k += group) {
      const Columns<Sum> rows = load_columns(matrix.data + k, starts);
      for (int i = 0; i < group; ++i) store(target + (k + i) * Width, rows.vectors[i]);
    }
    for (; k < depth; ++k) {
      for (int lane = 0; lane < lanes<Sum>; ++lane) target[k * Width + lane] = matrix.data[starts[lane] + k];
    }
  }
}

}  // namespace tessera::detail::cpu
