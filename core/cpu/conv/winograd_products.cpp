#include "core/cpu/conv/winograd_products.h"

namespace tessera::detail::cpu::winograd {
namespace {

/// The first three groups each prefetch this much of every cell of the next point's panel.
constexpr int64_t panel_share = ceil_div(width * panel_width, 3 * line_floats) * line_floats;

struct GroupProduct {
  const float* left;
  const float* right;
  const float* next_left;
  const float* next_right;
  float* sums;
};

template <int64_t Count>
[[gnu::always_inline]] inline void prefetch_floats(const float* first) {
#pragma GCC unroll 16
  for (int64_t i = 0; i < Count; i += line_floats) __builtin_prefetch(first + i);
}

/// Returns the first of the upcoming lines that it has not asked for.
template <class Left, int Rows>
const void* const* multiply_group(const GroupProduct& group, const PanelProduct& product, const void* const* line,
                                  const void* const* last_line) {
  constexpr bool is_transposed = std::is_same_v<Left, StripCell>;
  constexpr int64_t row_step = is_transposed ? 1 : Left::columns;
  constexpr int64_t depth_step = is_transposed ? Left::columns : 1;
  auto [left, right, next_left, next_right, out] = group;
  Vector<float> sums[Rows][2] = {};
  for (int64_t cell = product.cells; cell > 0; --cell) {
    prefetch_floats<group_rows * width>(next_left);
    prefetch_floats<panel_share>(next_right);
    if (line != last_line) __builtin_prefetch(*line++, 0, 2);
#pragma GCC unroll 8
    for (int k = 0; k < width; ++k) {
      const Vector<float> first = load(right + k * panel_width);
      const Vector<float> second = load(right + k * panel_width + width);
#pragma GCC unroll 12
      for (int row = 0; row < Rows; ++row) {
        const float factor = left[row * row_step + k * depth_step];
        sums[row][0] += factor * first;
        sums[row][1] += factor * second;
      }
    }
    left += Left::size;
    next_left += Left::size;
    right += PanelCell::size;
    next_right += PanelCell::size;
  }
  if (product.accumulate) {
#pragma GCC unroll 24
    for (int i = 0; i < 2 * Rows; ++i) sums[i / 2][i % 2] += load(out + i * width);
  }
#pragma GCC unroll 24
  for (int i = 0; i < 2 * Rows; ++i) store(out + i * width, sums[i / 2][i % 2]);
  return line;
}

}  // namespace

// One point's panel stays in the L1 cache while the groups stream past it.
template <class Left>
void multiply(const PanelProduct& product, const Upcoming& upcoming) {
  constexpr int third = group_rows / 3;
  static constexpr std::array kernels{multiply_group<Left, third>, multiply_group<Left, 2 * third>,
                                      multiply_group<Left, group_rows>};
  constexpr int64_t groups_per_cell = std::is_same_v<Left, StripCell> ? strip_width / group_rows : 1;
  const int64_t groups = ceil_div(product.rows, group_rows);
  const auto last_kernel = kernels[(product.rows - 1) % group_rows / third];
  const void* const* line = upcoming.begin();
  for (int64_t point = 0; point < points; ++point) {
    const float* left = product.left + point * Left::point_stride;
    const float* right = product.right + point * PanelCell::point_stride;
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t place = group % groups_per_cell;
      const float* cell = left + group / groups_per_cell * product.left_stride;
      const bool is_last_cell = group - place + groups_per_cell >= groups;
      const float* next_cell = is_last_cell ? left + Left::point_stride : cell + product.left_stride;
      const GroupProduct one{.left = cell + place * group_rows,
                             .right = right,
                             .next_left = next_cell + place * group_rows * width,
                             .next_right = right + PanelCell::point_stride + std::min<int64_t>(group, 2) * panel_share,
                             .sums = product.sums + group * SumCell::size + point * SumCell::point_stride};
      line = (group + 1 < groups ? kernels.back() : last_kernel)(one, product, line, upcoming.end());
    }
  }
}

template void multiply<GroupCell>(const PanelProduct&, const Upcoming&);
template void multiply<StripCell>(const PanelProduct&, const Upcoming&);

}  // namespace tessera::detail::cpu::winograd
