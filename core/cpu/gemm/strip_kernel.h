#pragma once

#include "core/cpu/gemm/lookahead.h"
#include "core/cpu/gemm/terms.h"

// The innermost loops of `gemm`: a strip of a few rows of `a` times a packed block of `b`, one tile of the output at a
// time. A tile's sums stay in registers, of which AVX-512 has 32 and narrower sets 16.
namespace tessera::detail::cpu::strips {

inline constexpr int tile_rows = vector_bytes == 64 ? 12 : 6;
template <class Sum>
inline constexpr int64_t tile_columns = 2 * lanes<Sum>;
/// There are kernels for the multiples of this many rows.
inline constexpr int row_unit = tile_rows / 3;
inline constexpr int64_t steps_per_prefetch = 4;

/// Rows with any stride take a general register each, so a tall tile needs them packed.
inline constexpr bool takes_any_row_stride = tile_rows <= 6;
inline constexpr int64_t most_steps = takes_any_row_stride ? 640 : 256;
/// Between the rows of a packed strip. The extra cache line puts them in different sets.
inline constexpr int64_t row_pitch = most_steps + 16;
/// Between the columns of a strip that is packed by columns.
template <class Sum>
inline constexpr int64_t column_pitch = round_up_to_vectors<Sum>(tile_rows);

/// out = a b + addend
template <class Sum>
struct Strip {
  int64_t rows;
  int64_t columns;
  int64_t steps;
  Matrix<Sum> a;  ///< Readable up to a whole number of row units. Packed, unless it is by rows and any stride will do.
  const Sum* b;   ///< Panels of [steps, tile_columns].
  int64_t panel_stride;
  Matrix<Sum> addend;
  Sum* out;
  int64_t out_stride;
};

/// Stores the part of a tile that lies within the strip.
template <class Sum>
[[gnu::noinline]] void store_edge(const Strip<Sum>& strip, int64_t left, const Sum* tile) {
  for (int64_t r = 0; r < strip.rows; ++r, tile += tile_columns<Sum>) {
    const Sum* addend = strip.addend.from(r, left).data;
    Sum* out = strip.out + r * strip.out_stride + left;
    for_each_vector<Sum>(std::min(tile_columns<Sum>, strip.columns - left), [&](int64_t i, auto count) {
      store(out + i, load(tile + i) + load(addend + i, count), count);
    });
  }
}

/// The tile at column `left`.
template <class Terms, int Rows, bool ByRows, class Sum>
[[gnu::always_inline]] inline void multiply_tile(const Strip<Sum>& strip, int64_t left, Lookahead::Cursor& ahead) {
  constexpr int64_t width = tile_columns<Sum>;
  const int64_t row_stride = takes_any_row_stride ? strip.a.row_stride : row_pitch;
  const Sum* a = strip.a.data;
  const Sum* b = strip.b + left / width * strip.panel_stride;
  Vector<Sum> sums[Rows][2] = {};
  const auto step = [&]() __attribute__((always_inline)) {
    const Vector<Sum> low = load(b);
    const Vector<Sum> high = load(b + lanes<Sum>);
#pragma GCC unroll 12
    for (int r = 0; r < Rows; ++r) {
      const Vector<Sum> factor = Terms::broadcast(a[ByRows ? r * row_stride : r]);
      Terms::multiply_add(sums[r][0], factor, low);
      Terms::multiply_add(sums[r][1], factor, high);
    }
    a += ByRows ? 1 : column_pitch<Sum>;
    b += width;
  };
  for (int64_t rounds = strip.steps / steps_per_prefetch; rounds > 0; --rounds) {
    ahead.advance();
#pragma GCC unroll 4
    for (int i = 0; i < steps_per_prefetch; ++i) step();
  }
#pragma GCC unroll 1
  for (int64_t rest = strip.steps % steps_per_prefetch; rest > 0; --rest) step();

  if (strip.rows < Rows || left + width > strip.columns) {
    Sum tile[Rows * width];
#pragma GCC unroll 24
    for (int i = 0; i < 2 * Rows; ++i) store(tile + i * lanes<Sum>, sums[i / 2][i % 2]);
    return store_edge(strip, left, tile);
  }
  const Sum* addend = strip.addend.data + left;
  Sum* out = strip.out + left;
  const int64_t addend_stride = strip.addend.row_stride;
  const int64_t out_stride = strip.out_stride;
#pragma GCC unroll 12
  for (int r = 0; r < Rows; ++r, addend += addend_stride, out += out_stride) {
    store(out, sums[r][0] + load(addend));
    store(out + lanes<Sum>, sums[r][1] + load(addend + lanes<Sum>));
  }
}

template <class Terms, int Rows, bool ByRows, class Sum>
[[gnu::noinline]] void multiply_tiles(const Strip<Sum>& strip, Lookahead::Cursor ahead) {
  for (int64_t left = 0; left < strip.columns; left += tile_columns<Sum>) {
    multiply_tile<Terms, Rows, ByRows>(strip, left, ahead);
  }
}

/// `ByRows` says whether the rows of `a` are contiguous, or else its columns.
template <class Terms, bool ByRows, class Sum>
void multiply(const Strip<Sum>& strip, Lookahead::Cursor ahead) {
  if (strip.rows <= row_unit) return multiply_tiles<Terms, row_unit, ByRows>(strip, ahead);
  if (strip.rows <= 2 * row_unit) return multiply_tiles<Terms, 2 * row_unit, ByRows>(strip, ahead);
  multiply_tiles<Terms, tile_rows, ByRows>(strip, ahead);
}

}  // namespace tessera::detail::cpu::strips
