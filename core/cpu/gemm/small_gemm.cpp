#include "core/cpu/gemm/small_gemm.h"

#include <array>
#include <utility>

#include "core/cpu/gemm/terms.h"
#include "core/cpu/kernels/tile.h"

namespace tessera::detail::cpu {
namespace {

// A tile of the output stays in registers, of which AVX-512 has 32 and narrower sets 16.
constexpr int tile_rows = 6;
constexpr int tile_vectors = vector_bytes == 64 ? 4 : 2;

/// The tile at (row, column), whose last vector is `last_width` wide if `Ragged`.
template <class Terms, int Rows, int Vectors, bool Ragged, class T = typename Terms::Sum>
void multiply_tile(const Product<T>& p, const Segments& segments, int64_t row, int64_t column, int64_t last_width) {
  const auto width = [&](int vector) { return Ragged && vector + 1 == Vectors ? last_width : lanes<T>; };
  const int64_t a_row_stride = p.a.row_stride;
  Vector<T> sums[Rows][Vectors] = {};
  for (int64_t segment = 0; segment < segments.count; ++segment) {
    const T* a = p.a.data + segment * segments.a_step + row * a_row_stride;
    const T* b = p.b.data + segment * segments.b_step + column;
    for (int64_t left = p.k; left > 0; --left, a += p.a.column_stride, b += p.b.row_stride) {
      Vector<T> factors[Vectors];
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) factors[v] = load(b + v * lanes<T>, width(v));
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) {
          if constexpr (Terms::per_step == 1) {
            sums[r][v] += a[r * a_row_stride] * factors[v];
          } else {
            Terms::multiply_add(sums[r][v], Terms::broadcast(a[r * a_row_stride]), factors[v]);
          }
        }
      }
    }
  }

  T* const out = p.out + row * p.out_stride + column;
  const int64_t out_stride = p.out_stride;
  const auto add = [&](const T* addend, int64_t stride) {
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Vectors; ++i) {
      sums[i / Vectors][i % Vectors] +=
          load(addend + i / Vectors * stride + i % Vectors * lanes<T>, width(i % Vectors));
    }
  };
  if (p.bias != nullptr) add(p.bias + column, 0);
  if (p.accumulate) add(out, out_stride);
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Vectors; ++i) {
    store(out + i / Vectors * out_stride + i % Vectors * lanes<T>, sums[i / Vectors][i % Vectors], width(i % Vectors));
  }
}

template <class Terms, bool Ragged, int... Index>
constexpr auto tile_kernels(std::integer_sequence<int, Index...> /*indices*/) {
  return std::array{multiply_tile<Terms, Index / tile_vectors + 1, Index % tile_vectors + 1, Ragged>...};
}

/// The next share of `left` items, at most `most`, such that the last share is not tiny.
int64_t next_share(int64_t left, int64_t most) {
  if (left <= most) return left;
  return left < 2 * most ? (left + 1) / 2 : most;
}

template <class Terms, class T>
void multiply_tiles(const Product<T>& product, const Segments& segments) {
  constexpr std::make_integer_sequence<int, tile_rows * tile_vectors> shapes;
  static constexpr auto ragged_kernels = tile_kernels<Terms, true>(shapes);
  // AVX-512's masks cost nothing, so it needs only one set of kernels.
  static constexpr auto whole_kernels = tile_kernels<Terms, vector_bytes == 64>(shapes);
  for (int64_t column = 0; column < product.n;) {
    const int64_t vectors = next_share(round_up_to_vectors<T>(product.n - column) / lanes<T>, tile_vectors);
    const int64_t last_width = std::min(lanes<T>, product.n - column - (vectors - 1) * lanes<T>);
    const auto& kernels = last_width == lanes<T> ? whole_kernels : ragged_kernels;
    for (int64_t row = 0; row < product.m;) {
      const int64_t rows = next_share(product.m - row, tile_rows);
      kernels[(rows - 1) * tile_vectors + vectors - 1](product, segments, row, column, last_width);
      row += rows;
    }
    column += vectors * lanes<T>;
  }
}

}  // namespace

template <class T>
void small_gemm(const Product<T>& product, const Segments& segments) {
  multiply_tiles<WideTerms<T>>(product, segments);
}

#ifdef TESSERA_HAS_PAIRED_TERMS
void small_paired_gemm(const Product<float>& product) { multiply_tiles<PairedTerms>(product, {}); }
#endif

template void small_gemm(const Product<float>&, const Segments&);
template void small_gemm(const Product<double>&, const Segments&);

}  // namespace tessera::detail::cpu
