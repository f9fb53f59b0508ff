#include "core/cpu/transpose.h"

#include <utility>

#include "core/cpu/simd.h"

namespace tessera::detail::cpu {
namespace {

/// Alternates the lanes of `a` and `b`, from lane `First` on.
template <int First, class Lanes, int... Lane>
Lanes interleave(Lanes a, Lanes b, std::integer_sequence<int, Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * static_cast<int>(sizeof...(Lane)))...);
}

/// At most a vector's width each way. Interleaving the two halves of a square log2(side) times transposes it.
template <class T>
void transpose_square(T* out, int64_t out_stride, const T* source, int64_t source_stride, int64_t rows,
                      int64_t columns) {
  constexpr int side = lanes<T>;
  constexpr std::make_integer_sequence<int, side> indices;
  Vector<T> lines[side];
#pragma GCC unroll 16
  for (int i = 0; i < side; ++i) lines[i] = i < rows ? load(source + i * source_stride, columns) : Vector<T>{};
#pragma GCC unroll 4
  for (int round = 1; round < side; round *= 2) {
    Vector<T> mixed[side];
#pragma GCC unroll 8
    for (int i = 0; i < side / 2; ++i) {
      mixed[2 * i] = interleave<0>(lines[i], lines[i + side / 2], indices);
      mixed[2 * i + 1] = interleave<side / 2>(lines[i], lines[i + side / 2], indices);
    }
#pragma GCC unroll 16
    for (int i = 0; i < side; ++i) lines[i] = mixed[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < side; ++i) {
    if (i < columns) store(out + i * out_stride, lines[i], rows);
  }
}

}  // namespace

template <class T>
void transpose(T* out, int64_t out_stride, const T* source, int64_t source_stride, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; i += lanes<T>) {
    for (int64_t j = 0; j < columns; j += lanes<T>) {
      transpose_square(out + j * out_stride + i, out_stride, source + i * source_stride + j, source_stride,
                       std::min(lanes<T>, rows - i), std::min(lanes<T>, columns - j));
    }
  }
}

template void transpose(float*, int64_t, const float*, int64_t, int64_t, int64_t);
template void transpose(double*, int64_t, const double*, int64_t, int64_t, int64_t);

}  // namespace tessera::detail::cpu
