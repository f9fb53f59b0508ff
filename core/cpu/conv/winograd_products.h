#pragma once

#include <array>

#include "core/cpu/conv/winograd_transforms.h"
#include "core/cpu/kernels/tile.h"
#include "core/cpu/simd_wide.h"

// The 36 matrix products of Winograd's method. Their operands are cut into cells, and a cell holds the same small block
// of all 36 matrices. A transform then touches one short range of memory, and the long strides fall to the products,
// which have the time to prefetch.
namespace tessera::detail::cpu::winograd {

inline constexpr int64_t width = lanes<float>;
inline constexpr int64_t line_floats = cache_line_bytes / sizeof(float);

// The sums of a group of rows and a panel of columns stay in registers, of which AVX-512 has 32 and narrower sets 16.
inline constexpr int group_rows = vector_bytes == 64 ? 12 : 6;
inline constexpr int64_t panel_width = 2 * width;
/// Whole groups and whole vectors.
inline constexpr int64_t strip_width = 3 * width;

template <int64_t Rows, int64_t Columns>
struct Cell {
  static constexpr int64_t rows = Rows;
  static constexpr int64_t columns = Columns;
  /// An odd number of cache lines keeps the points out of each other's sets.
  static constexpr int64_t point_stride = (ceil_div(Rows * Columns, line_floats) | 1) * line_floats;
  static constexpr int64_t size = points * point_stride;

  // For `transform`, on the vector at `first` and those at the same place in the other points.
  static auto reader(const float* first) {
    return [first](int i, int j) { return load(first + (i * input_side + j) * point_stride); };
  }
  static auto writer(float* first) {
    return [first](int i, int j, Vector<float> value) { store(first + (i * input_side + j) * point_stride, value); };
  }
};

// Each operand's cell covers `width` terms of the sums.
using GroupCell = Cell<group_rows, width>;   ///< Of a left operand.
using StripCell = Cell<width, strip_width>;  ///< Of a left operand that is stored transposed.
using PanelCell = Cell<width, panel_width>;  ///< Of the right operand.
using SumCell = Cell<group_rows, panel_width>;

/// Cache lines that will be needed after a product, which asks for them one by one. A burst would stall its own loads.
class Upcoming {
 public:
  /// What does not fit is left out.
  template <class S>
  void add(const S* first, int64_t count) {
    constexpr int64_t step = cache_line_bytes / sizeof(S);
    for (int64_t i = 0; i < count && size_ < lines_.size(); i += step) lines_[size_++] = first + i;
  }

  const void* const* begin() const { return lines_.data(); }
  const void* const* end() const { return lines_.data() + size_; }

 private:
  std::array<const void*, 3072> lines_;
  size_t size_ = 0;
};

/// sums (+)= left right, at every point. The cells of an operand follow each other along the sum.
struct PanelProduct {
  const float* left;
  int64_t left_stride;  ///< Between groups, or between strips.
  const float* right;
  float* sums;  ///< A cell for each group.
  int64_t rows;
  int64_t cells;
  bool accumulate;
};

/// `Left` is GroupCell or StripCell. Its rows must be initialised up to a multiple of a third of a group.
template <class Left>
void multiply(const PanelProduct& product, const Upcoming& upcoming);

}  // namespace tessera::detail::cpu::winograd
