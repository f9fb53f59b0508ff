#include "core/cpu/gemm/packed_gemm.h"

#include "core/cpu/kernels/tile.h"
#include "core/cpu/simd.h"

namespace tessera::detail::cpu {
namespace {

// A tile of the output stays in registers, a panel of b in the L1 cache, and a block of a in the L2 cache.
constexpr int64_t tile_rows = 6;
constexpr int64_t tile_vectors = 2;
constexpr int64_t tile_columns = tile_vectors * lanes<float>;
constexpr int64_t block_depth = 256;
constexpr int64_t block_rows = 144;
constexpr int64_t block_columns = 1024;

/// Lays [rows, depth] out as panels of [depth, Width], and pads the last with zeros.
template <int64_t Width>
void pack(const Matrix<float>& matrix, int64_t rows, int64_t depth, float* out) {
  const int64_t whole = rows / Width * Width;
  if (matrix.row_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t row = 0; row < whole; row += Width) {
        std::memcpy(out + row * depth + k * Width, matrix.from(row, k).data, Width * sizeof(float));
      }
    }
  } else {
    for (int64_t row = 0; row < whole; row += Width) {
      for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 16
        for (int64_t i = 0; i < Width; ++i) out[row * depth + k * Width + i] = *matrix.from(row + i, k).data;
      }
    }
  }
  for (int64_t k = 0; whole < rows && k < depth; ++k) {
    for (int64_t i = 0; i < Width; ++i) {
      out[whole * depth + k * Width + i] = whole + i < rows ? *matrix.from(whole + i, k).data : 0;
    }
  }
}

[[gnu::noinline]] void multiply_tile(const float* a, const float* b, int64_t depth, float* out, int64_t out_stride,
                                     TileSize size, bool accumulate) {
  for (int64_t r = 0; r < size.rows; ++r) {
    __builtin_prefetch(out + r * out_stride);
    __builtin_prefetch(out + r * out_stride + size.columns - 1);
  }
  Vector<float> sums[tile_rows][tile_vectors] = {};
#pragma GCC unroll 4
  for (; depth > 0; --depth, a += tile_rows, b += tile_columns) {
#pragma GCC unroll 16
    for (int64_t i = 0; i < tile_rows * tile_vectors; ++i) {
      sums[i / tile_vectors][i % tile_vectors] += a[i / tile_vectors] * load(b + i % tile_vectors * lanes<float>);
    }
  }
  float results[tile_rows][tile_columns];
#pragma GCC unroll 16
  for (int64_t i = 0; i < tile_rows * tile_vectors; ++i) {
    store(results[i / tile_vectors] + i % tile_vectors * lanes<float>, sums[i / tile_vectors][i % tile_vectors]);
  }
  for (int64_t r = 0; r < size.rows; ++r, out += out_stride) {
    for_each_vector<float>(size.columns, [&](int64_t i, auto width) {
      store(out + i, accumulate ? load(results[r] + i) + load(out + i, width) : load(results[r] + i), width);
    });
  }
}

/// Of at most `block_depth` terms and `block_columns` columns.
void multiply_slab(const Product<float>& p, float* packed_a, float* packed_b) {
  pack<tile_columns>(p.b.transposed(), p.n, p.k, packed_b);
  for (int64_t top = 0; top < p.m; top += block_rows) {
    const int64_t rows = std::min(block_rows, p.m - top);
    pack<tile_rows>(p.a.from(top, 0), rows, p.k, packed_a);
    for (int64_t column = 0; column < p.n; column += tile_columns) {
      for (int64_t row = 0; row < rows; row += tile_rows) {
        multiply_tile(packed_a + row * p.k, packed_b + column * p.k, p.k, p.out + (top + row) * p.out_stride + column,
                      p.out_stride, {std::min(tile_rows, rows - row), std::min(tile_columns, p.n - column)},
                      p.accumulate);
      }
    }
  }
}

}  // namespace

bool suits_packing(const Product<float>& product) {
  constexpr int64_t shortest_sum = 2 * block_depth;
  constexpr int64_t shortest_side = 128;
  return vector_bytes == 32 && product.bias == nullptr && product.b.column_stride == 1 && product.k >= shortest_sum &&
         std::min(product.m, product.n) >= shortest_side;
}

int64_t packed_gemm_scratch(const Product<float>& product) {
  return (block_rows + std::min(block_columns, ceil_div(product.n, tile_columns) * tile_columns)) * block_depth;
}

void packed_gemm(const Product<float>& product, float* scratch) {
  const int64_t slabs = ceil_div(product.k, block_depth);
  for (int64_t left = 0; left < product.n; left += block_columns) {
    for (int64_t number = 0; number < slabs; ++number) {
      const int64_t first = product.k * number / slabs;
      Product<float> slab = product;
      slab.n = std::min(block_columns, product.n - left);
      slab.k = product.k * (number + 1) / slabs - first;
      slab.a = product.a.from(0, first);
      slab.b = product.b.from(first, left);
      slab.out += left;
      slab.accumulate = product.accumulate || number > 0;
      multiply_slab(slab, scratch, scratch + block_rows * block_depth);
    }
  }
}

}  // namespace tessera::detail::cpu
