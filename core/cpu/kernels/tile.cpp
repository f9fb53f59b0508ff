#include "core/cpu/kernels/tile.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

#include <algorithm>
#include <utility>

#include "core/cpu/transpose.h"
#include "core/portable/element_types.h"

namespace tessera::detail::cpu {
namespace {

/// Below this many columns, a row is too short to repay the set-up of a vector loop.
constexpr int64_t short_row = 8;

template <class To, class From>
void convert_row(To* out, const From* source, int64_t count) {
  int64_t done = 0;
#ifdef __F16C__
  // Compilers do not vectorise these two conversions.
  if constexpr (std::is_same_v<To, float> && std::is_same_v<From, Half>) {
    for (; done + 8 <= count; done += 8) {
      _mm256_storeu_ps(out + done, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source + done))));
    }
  } else if constexpr (std::is_same_v<To, Half> && std::is_same_v<From, float>) {
    for (; done + 8 <= count; done += 8) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(out + done),
                       _mm256_cvtps_ph(_mm256_loadu_ps(source + done), _MM_FROUND_TO_NEAREST_INT));
    }
  }
#endif
  if constexpr (std::is_class_v<To>) {  // NOLINT(bugprone-branch-clone): the check cannot see into OpenMP loops
                                        // Assigning the whole struct would not vectorise.
#pragma omp simd
    for (int64_t i = done; i < count; ++i) out[i].bits = convert<To>(source[i]).bits;
  } else {
#pragma omp simd
    for (int64_t i = done; i < count; ++i) out[i] = convert<To>(source[i]);
  }
}

template <class To, class From>
void copy_tile(void* out, TileStrides out_strides, const void* source, TileStrides source_strides, TileSize size) {
  if constexpr (std::is_same_v<To, From> && std::is_floating_point_v<To>) {
    const bool crosses = out_strides.column == 1 && source_strides.row == 1 && source_strides.column > 1;
    if (crosses && std::min(size.rows, size.columns) >= short_row) {
      transpose(static_cast<To*>(out), out_strides.row, static_cast<const To*>(source), source_strides.column,
                size.columns, size.rows);
      return;
    }
  }
  if (size.columns < short_row && size.rows > size.columns) {
    std::swap(size.rows, size.columns);
    std::swap(out_strides.row, out_strides.column);
    std::swap(source_strides.row, source_strides.column);
  }
  for (int64_t row = 0; row < size.rows; ++row) {
    To* to = static_cast<To*>(out) + row * out_strides.row;
    const From* from = static_cast<const From*>(source) + row * source_strides.row;
    if (out_strides.column == 1 && source_strides.column == 1) {
      convert_row(to, from, size.columns);
    } else if (out_strides.column == 1 && source_strides.column == 0) {
      std::fill_n(to, size.columns, convert<To>(*from));
    } else {
      for (int64_t left = size.columns; left > 0; --left, to += out_strides.column, from += source_strides.column) {
        *to = convert<To>(*from);
      }
    }
  }
}

template <class T>
constexpr bool is_compute_type = std::is_floating_point_v<T> || std::is_same_v<T, int64_t>;

}  // namespace

CopyTile tile_copier(DType out, DType source) {
  CopyTile copier = nullptr;
  if (out == source && out != DType::f32 && out != DType::f64) {
    with_element_bits(out, [&]<class Bits>() { copier = copy_tile<Bits, Bits>; });
    return copier;
  }
  with_element(out, [&]<class To>() {
    with_element(source, [&]<class From>() {
      // Booleans are read as bytes, which vectorises.
      using Stored = std::conditional_t<std::is_same_v<From, bool>, uint8_t, From>;
      if constexpr (is_compute_type<To> || is_compute_type<From>) copier = copy_tile<To, Stored>;
    });
  });
  return copier;
}

}  // namespace tessera::detail::cpu
