#pragma once

#include <span>

#include "core/cpu/gemm/gemm.h"
#include "core/cpu/gemm/terms.h"

// Copies the operands of a product into the order in which its kernel reads them. A source's depth is in terms, and the
// copy has a lane for each step.
namespace tessera::detail::cpu {

template <class Terms>
using Operand = Matrix<typename Terms::Element>;

/// Copies rows, and pads each with zeros to whole vectors.
template <class Terms, class Sum>
void pack_rows(Operand<Terms> matrix, int64_t rows, int64_t depth, Sum* out, int64_t out_stride) {
  constexpr int64_t per_vector = lanes<Sum> * Terms::per_step;
  for (int64_t row = 0; row < rows; ++row, out += out_stride) {
    const auto* source = matrix.from(row, 0).data;
    Sum* target = out;
    int64_t k = 0;
    for (; k + per_vector <= depth; k += per_vector, target += lanes<Sum>)
      store(target, Terms::load_along(source + k, per_vector));
    if (k < depth) store(target, Terms::load_along(source + k, depth - k));
  }
}

/// For a matrix with contiguous columns, lays the `Height` rows from each of the ascending `tops` out as a strip of
/// [steps, Height]. Rows past the last are zeros.
template <class Terms, int64_t Height, class Sum>
void pack_strips(Operand<Terms> matrix, int64_t rows, int64_t depth, std::span<const int64_t> tops, Sum* out,
                 int64_t strip_stride) {
  const int64_t stride = matrix.column_stride;
  const auto copy = [&](const auto& count_at) __attribute__((always_inline)) {
    for (int64_t k = 0; k < depth; k += Terms::per_step, out += Height) {
      const auto* source = matrix.data + k * stride;
      Sum* strip = out;
      for (const int64_t top : tops) {
        for (int64_t i = 0; i < Height; i += lanes<Sum>)
          store(strip + i, Terms::load_across(source + top + i, stride, depth - k, count_at(top + i)));
        strip += strip_stride;
      }
    }
  };
  if (tops.back() + Height <= rows) return copy([](int64_t /*row*/) { return lanes<Sum>; });
  copy([&](int64_t row) { return std::clamp<int64_t>(rows - row, 0, lanes<Sum>); });
}

/// Lays a matrix with contiguous rows out as panels of [steps, Width], and pads the last with zeros.
template <class Terms, int64_t Width, class Sum>
void pack_panels(Operand<Terms> matrix, int64_t depth, int64_t columns, Sum* out, int64_t panel_stride) {
  static_assert(Width % lanes<Sum> == 0);
  // As many rows as an L1 cache has ways, so that no stride makes them evict each other.
  constexpr int64_t rows_at_once = 8;
  const int64_t stride = matrix.row_stride;
  for (int64_t first = 0; first < depth; first += rows_at_once) {
    const int64_t rows = std::min(rows_at_once, depth - first);
    Sum* panel = out + first / Terms::per_step * Width;
    for (int64_t left = 0; left < columns; left += Width, panel += panel_stride) {
      const auto copy = [&](auto row_count, auto width) __attribute__((always_inline)) {
        const auto* source = matrix.data + first * stride + left;
        Sum* target = panel;
        for (int64_t row = 0; row < row_count; row += Terms::per_step, target += Width) {
          for (int64_t i = 0; i < Width; i += lanes<Sum>) {
            store(target + i, Terms::load_across(source + row * stride + i, stride, row_count - row,
                                                 std::clamp<int64_t>(width - i, 0, lanes<Sum>)));
          }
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

/// Gives each lane the steps of the contiguous terms at its start. Each step is a vector, `pitch` after the last.
template <class Terms, class Sum>
[[gnu::always_inline]] inline void pack_columns(const typename Terms::Element* source, const LaneRows<Sum>& starts,
                                                int64_t depth, Sum* out, int64_t pitch) {
  constexpr int group = group_lanes<Sum>;
  int64_t k = 0;
  for (; k + group * Terms::per_step <= depth; k += group * Terms::per_step, out += group * pitch) {
    const Columns<Sum> steps = Terms::load_transposing(source + k, starts);
    for (int i = 0; i < group; ++i) store(out + i * pitch, steps.vectors[i]);
  }
  for (int lane = 0; lane < lanes<Sum> && k < depth; ++lane) {
    const Vector<Sum> rest = Terms::load_along(source + starts[lane] + k, depth - k);
    for (int64_t i = 0; i < steps_for<Terms>(depth - k); ++i) out[i * pitch + lane] = rest[i];
  }
}

/// As `pack_panels`, for a matrix with contiguous columns. The padding repeats the last column.
template <class Terms, int64_t Width, class Sum>
void pack_panels_transposing(Operand<Terms> matrix, int64_t depth, int64_t columns, Sum* out, int64_t panel_stride) {
  for (int64_t left = 0; left < (columns + Width - 1) / Width * Width; left += lanes<Sum>) {
    pack_columns<Terms>(matrix.data, lane_rows<Sum>(left, columns, matrix.column_stride), depth,
                        out + left / Width * panel_stride + left % Width, Width);
  }
}

}  // namespace tessera::detail::cpu
