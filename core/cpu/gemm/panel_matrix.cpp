#include "core/cpu/gemm/panel_matrix.h"

#include <array>
#include <utility>

#include "core/cpu/kernels/tile.h"
#include "core/cpu/simd.h"

namespace tessera::detail::cpu {
namespace {

// A tile of the output stays in registers, of which AVX-512 has 32 and narrower sets 16.
constexpr int most_rows = 6;
constexpr int panel_vectors = vector_bytes == 64 ? 4 : 2;
template <class T>
constexpr int64_t panel_width = panel_vectors * lanes<T>;

template <class T>
struct PanelTile {
  const T* a;
  const T* panel;
  int64_t depth;
  Matrix<T> addend;
  T* out;
  int64_t out_stride;
  int64_t width;
};

template <class T, int Rows>
void multiply_panel(const PanelTile<T>& tile) {
  const int64_t depth = tile.depth;
  const T* a = tile.a;
  const T* b = tile.panel;
  Vector<T> sums[Rows][panel_vectors] = {};
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k, b += panel_width<T>) {
#pragma GCC unroll 32
    for (int i = 0; i < Rows * panel_vectors; ++i) {
      sums[i / panel_vectors][i % panel_vectors] +=
          a[i / panel_vectors * depth + k] * load(b + i % panel_vectors * lanes<T>);
    }
  }
  T results[Rows][panel_width<T>];
#pragma GCC unroll 32
  for (int i = 0; i < Rows * panel_vectors; ++i) {
    store(results[i / panel_vectors] + i % panel_vectors * lanes<T>, sums[i / panel_vectors][i % panel_vectors]);
  }
  for (int row = 0; row < Rows; ++row) {
    const T* addend = tile.addend.data == nullptr ? nullptr : tile.addend.from(row, 0).data;
    for_each_vector<T>(tile.width, [&](int64_t i, auto width) {
      const Vector<T> sum = load(results[row] + i);
      store(tile.out + row * tile.out_stride + i, addend == nullptr ? sum : sum + load(addend + i, width), width);
    });
  }
}

template <class T, int... Index>
constexpr auto panel_kernels(std::integer_sequence<int, Index...> /*indices*/) {
  return std::array{multiply_panel<T, Index + 1>...};
}

}  // namespace

template <class T>
PanelMatrix<T>::PanelMatrix(const Matrix<T>& matrix, int64_t depth, int64_t columns)
    : depth_(depth),
      columns_(columns),
      memory_(Array::empty({ceil_div(columns, panel_width<T>), depth, panel_width<T>}, dtype_of<T>(), Device::cpu())),
      panels_(memory_.data<T>()) {
  T* next = panels_;
  for (int64_t left = 0; left < columns; left += panel_width<T>) {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t column = left; column < left + panel_width<T>; ++column) {
        *next++ = column < columns ? *matrix.from(k, column).data : 0;
      }
    }
  }
}

template <class T>
void PanelMatrix<T>::multiply(const T* a, int64_t rows, T* out, const Matrix<T>& addend) const {
  static constexpr auto kernels = panel_kernels<T>(std::make_integer_sequence<int, most_rows>{});
  // The tiles are about equally tall, because a thin one has too few sums to hide the latency of an addition.
  const int64_t tiles = ceil_div(rows, most_rows);
  const int64_t height = rows / tiles;
  const int64_t taller = rows % tiles;
  for (int64_t left = 0; left < columns_; left += panel_width<T>) {
    for (int64_t number = 0; number < tiles; ++number) {
      const int64_t top = number * height + std::min(number, taller);
      kernels[number < taller ? height : height - 1](
          {.a = a + top * depth_,
           .panel = panels_ + left * depth_,
           .depth = depth_,
           .addend = addend.data == nullptr ? addend : addend.from(top, left),
           .out = out + top * columns_ + left,
           .out_stride = columns_,
           .width = std::min(panel_width<T>, columns_ - left)});
    }
  }
}

template class PanelMatrix<float>;
template class PanelMatrix<double>;

}  // namespace tessera::detail::cpu
