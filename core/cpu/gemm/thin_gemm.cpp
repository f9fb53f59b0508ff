#include "core/cpu/gemm/thin_gemm.h"

#include <array>
#include <utility>

#include "core/cpu/gemm/gemm.h"
#include "core/cpu/gemm/terms.h"
#include "core/cpu/kernels/tile.h"
#include "core/cpu/scratch.h"
#include "core/cpu/simd_wide.h"
#include "core/portable/element.h"

namespace tessera::detail::cpu {
namespace {

/// Elements of `b` are read in blocks of two f32 vectors.
constexpr int64_t block = 2 * lanes<float>;
constexpr int64_t cache_line = 64;
/// The least part of `b` that repays waking a thread.
constexpr int64_t weights_per_thread = int64_t{1} << 15;

struct Block {
  Vector<float> first;
  Vector<float> second;
};

/// Where `load_block` puts element i. For bf16, the even elements come before the odd ones, which takes no shuffle.
template <class B>
int64_t place_of(int64_t i) {
  if constexpr (!std::is_same_v<B, BFloat16>) return i;
  const auto within = static_cast<int64_t>(static_cast<uint64_t>(i) % block);
  return i - within + (within & 1) * lanes<float> + (within >> 1);
}

[[gnu::always_inline]] inline Block load_block(const float* source) {
  return {load(source), load(source + lanes<float>)};
}

[[gnu::always_inline]] inline Block load_block(const BFloat16* source) {
  Vector<uint32_t> pairs;
  std::memcpy(&pairs, source, vector_bytes);
  return {Vector<float>(pairs << 16U), Vector<float>(pairs & 0xffff0000U)};
}

[[gnu::always_inline]] inline Block load_block(const Half* source) {
  return {load_wide(source), load_wide(source + lanes<float>)};
}

/// Reads only `count` < block elements. The rest are zero.
template <class B>
Block load_partial_block(const B* source, int64_t count) {
  B padded[block] = {};
  std::copy_n(source, count, padded);
  return load_block(padded);
}

/// One product of the batch. For dot products, the rows of `a` are contiguous and padded with zeros to whole blocks.
template <class B>
struct ThinProduct {
  int64_t m;
  int64_t n;
  int64_t k;
  Matrix<float> a;
  Matrix<B> b;
  const B* bias;
  bool accumulate;
  float* wide_out;  ///< One of the two is null.
  B* out;

  void finish(int64_t row, int64_t column, float sum) const {
    const int64_t index = row * n + column;
    if (bias != nullptr) sum += bias[column];
    if (wide_out != nullptr) {
      wide_out[index] = accumulate ? sum + wide_out[index] : sum;
    } else {
      out[index] = B(accumulate ? sum + out[index] : sum);
    }
  }
};

// Where the columns of `b` are contiguous, as a linear layer's are, each output is a dot product. A tile takes one
// column from each quarter of `b`, so consecutive tiles read four long sequential streams.

constexpr int streams = 4;
/// The sums of a tile stay in registers, of which AVX-512 has 32 and narrower sets 16.
constexpr int most_dot_rows = vector_bytes == 64 ? 6 : 3;
/// In bytes. The processor's own prefetcher stops at the end of each page.
constexpr int64_t prefetch_distance = 1024;

template <class B, int Rows>
void dot_tile(const ThinProduct<B>& p, int64_t top, int64_t tile) {
  const int64_t spacing = ceil_div(p.n, streams);
  const B* columns[streams];
  for (int s = 0; s < streams; ++s) columns[s] = p.b.from(0, std::min(tile + s * spacing, p.n - 1)).data;
  const Matrix<float> a = p.a.from(top, 0);
  Vector<float> sums[streams][Rows] = {};
  const auto add = [&](int s, int64_t i, const Block& weights) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      sums[s][r] += load(a.data + r * a.row_stride + i) * weights.first;
      sums[s][r] += load(a.data + r * a.row_stride + i + lanes<float>) * weights.second;
    }
  };
  const int64_t whole = p.k / block * block;
  for (int64_t i = 0; i < whole; i += block) {
#pragma GCC unroll 4
    for (int s = 0; s < streams; ++s) {
      for (int64_t byte = 0; byte < block * int64_t{sizeof(B)}; byte += cache_line) {
        __builtin_prefetch(reinterpret_cast<const char*>(columns[s] + i) + prefetch_distance + byte);
      }
      add(s, i, load_block(columns[s] + i));
    }
  }
  if (whole < p.k) {
#pragma GCC unroll 4
    for (int s = 0; s < streams; ++s) add(s, whole, load_partial_block(columns[s] + whole, p.k - whole));
  }
  float results[streams][Rows];
#pragma GCC unroll 32
  for (int i = 0; i < streams * Rows; ++i) {
    results[i / Rows][i % Rows] = fold_lanes<float>(sums[i / Rows][i % Rows], [](auto x, auto y) { return x + y; });
  }
  for (int s = 0; s < streams && tile + s * spacing < p.n; ++s) {
    for (int r = 0; r < Rows; ++r) p.finish(top + r, tile + s * spacing, results[s][r]);
  }
}

template <class B, int... Index>
constexpr auto dot_kernels(std::integer_sequence<int, Index...> /*indices*/) {
  return std::array{dot_tile<B, Index + 1>...};
}

template <class B>
void dot_tiles(const ThinProduct<B>& p, int64_t begin, int64_t end) {
  static constexpr auto kernels = dot_kernels<B>(std::make_integer_sequence<int, most_dot_rows>{});
  for (int64_t tile = begin; tile < end; ++tile) {
    for (int64_t top = 0; top < p.m; top += most_dot_rows) {
      kernels[std::min<int64_t>(most_dot_rows, p.m - top) - 1](p, top, tile);
    }
  }
}

// Where the rows of `b` are contiguous, as cached values are, multiples of them are added to sums in the L1 cache.

/// Shared by the output rows, which sets the width of a strip of columns.
constexpr int64_t sums_per_strip = 4096;
/// Partial sums of this many terms keep the rounding error of a long sum small.
constexpr int64_t terms_per_sum = 256;

/// Adds `Terms` rows of `b`, `spacing` apart from `first` on, to the `sums` of a strip of columns.
template <int Terms, class B>
void add_rows(const ThinProduct<B>& p, int64_t first, int64_t spacing, int64_t left, int64_t width, float* sums) {
  const Matrix<B> b = p.b.from(first, left);
  const Matrix<float> a = p.a.from(0, first);
  const int64_t rows = p.m;
  const int64_t step = spacing * a.column_stride;
  const int64_t pitch = ceil_div(width, block) * block;
  const int64_t ahead = std::max(b.row_stride, prefetch_distance / int64_t{sizeof(B)});
  const auto add = [&](int64_t i, const auto& read) __attribute__((always_inline)) {
    Block terms[Terms];
#pragma GCC unroll 4
    for (int t = 0; t < Terms; ++t) {
      const B* source = b.data + t * spacing * b.row_stride + i;
      __builtin_prefetch(source + ahead);
      terms[t] = read(source);
    }
    for (int64_t r = 0; r < rows; ++r) {
      float* own = sums + r * pitch + i;
      Block sum = load_block(own);
#pragma GCC unroll 4
      for (int t = 0; t < Terms; ++t) {
        sum.first += a.data[r * a.row_stride + t * step] * terms[t].first;
        sum.second += a.data[r * a.row_stride + t * step] * terms[t].second;
      }
      store(own, sum.first);
      store(own + lanes<float>, sum.second);
    }
  };
  const int64_t whole = width / block * block;
  for (int64_t i = 0; i < whole; i += block) add(i, [](const B* source) { return load_block(source); });
  if (whole < width) add(whole, [&](const B* source) { return load_partial_block(source, width - whole); });
}

/// The columns of the blocks from `begin` to `end`.
template <class B>
void scaled_row_sums(const ThinProduct<B>& p, int64_t begin, int64_t end) {
  alignas(cache_line) float totals[sums_per_strip];
  alignas(cache_line) float sums[sums_per_strip];
  const int64_t widest_strip = sums_per_strip / p.m / block * block;
  for (int64_t left = begin * block; left < end * block; left += widest_strip) {
    const int64_t pitch = std::min(widest_strip, end * block - left);
    const int64_t width = std::min(pitch, p.n - left);
    std::fill_n(totals, p.m * pitch, 0.0F);
    for (int64_t top = 0; top < p.k; top += terms_per_sum) {
      const int64_t terms = std::min(terms_per_sum, p.k - top);
      const int64_t spacing = terms / streams;
      std::fill_n(sums, p.m * pitch, 0.0F);
      for (int64_t i = 0; i < spacing; ++i) add_rows<streams>(p, top + i, spacing, left, width, sums);
      for (int64_t i = streams * spacing; i < terms; ++i) add_rows<1>(p, top + i, 0, left, width, sums);
      for (int64_t i = 0; i < p.m * pitch; ++i) totals[i] += sums[i];
    }
    for (int64_t r = 0; r < p.m; ++r) {
      for (int64_t i = 0; i < width; ++i) p.finish(r, left + i, totals[r * pitch + place_of<B>(i)]);
    }
  }
}

bool has_contiguous_columns(const Array& b) { return b.stride(2) != 1; }

/// Returns `a` in f32. For dot products, its rows are whole blocks in the order of `load_block`.
template <class B>
Array widened_rows(const Array& a, bool for_dots) {
  const int64_t k = a.size(2);
  const int64_t step = a.stride(2);
  const int64_t pitch = ceil_div(k, block) * block;
  if (std::is_same_v<B, float> && (!for_dots || (step == 1 && pitch == k))) return a;
  Array wide = Array::empty({a.size(0), a.size(1), pitch}, DType::f32, Device::cpu());
  for (int64_t row = 0; row < a.size(0) * a.size(1); ++row) {
    const B* source = a.data<B>() + row / a.size(1) * a.stride(0) + row % a.size(1) * a.stride(1);
    float* out = wide.data<float>() + row * pitch;
    std::fill_n(out + pitch - block, block, 0.0F);
    for (int64_t i = 0; i < k; ++i) out[for_dots ? place_of<B>(i) : i] = source[i * step];
  }
  return wide;
}

template <class B>
void multiply_thin(const op::Matmul& args) {
  const Array& b = args.b;
  const auto [count, m, k, n] = std::array{b.size(0), args.a.size(1), b.size(1), b.size(2)};
  const bool by_dots = has_contiguous_columns(b);
  const Array a = widened_rows<B>(args.a, by_dots);
  const bool is_wide = args.out.dtype() == DType::f32;
  const ThinProduct<B> first{.m = m,
                             .n = n,
                             .k = k,
                             .a = {a.data<float>(), a.stride(1), a.stride(2)},
                             .b = {b.data<B>(), b.stride(1), b.stride(2)},
                             .bias = args.bias.data<B>(),
                             .accumulate = args.accumulate,
                             .wide_out = is_wide ? args.out.data<float>() : nullptr,
                             .out = is_wide ? nullptr : args.out.data<B>()};
  const int64_t a_step = a.stride(0);
  const int64_t b_step = b.stride(0);
  const auto product_at = [&](int64_t index) {
    ThinProduct<B> p = first;
    p.a.data += index * a_step;
    p.b.data += index * b_step;
    if (is_wide) {
      p.wide_out += index * p.m * p.n;
    } else {
      p.out += index * p.m * p.n;
    }
    return p;
  };

  // A job is a tile, or a block of columns. No sum is split between jobs.
  const int64_t jobs = ceil_div(n, by_dots ? streams : block);
  const int threads = threads_for(count * k * n, weights_per_thread);
  for_each_part(threads, count * jobs, [&](int /*part*/, int64_t begin, int64_t end) {
    for (int64_t index = begin / jobs; index * jobs < end; ++index) {
      const int64_t from = std::max<int64_t>(begin - index * jobs, 0);
      const int64_t to = std::min(end - index * jobs, jobs);
      by_dots ? dot_tiles(product_at(index), from, to) : scaled_row_sums(product_at(index), from, to);
    }
  });
}

/// With more, the packed product is faster. With AVX2, widening a 16-bit matrix delays that point.
int64_t most_rows(DType dtype) {
  if (dtype == DType::bf16 && multiplies_pairs()) return 6;
  return is_low_precision(dtype) && vector_bytes < 64 ? 32 : 16;
}

}  // namespace

bool suits_thin_gemm(const op::Matmul& args) {
  constexpr int64_t smallest_matrix = 4096;
  constexpr int64_t shortest_run = 32;
  const Array& b = args.b;
  return b.dtype() != DType::f64 && args.a.dtype() == b.dtype() && args.a.size(1) <= most_rows(b.dtype()) &&
         b.size(1) * b.size(2) >= smallest_matrix && b.size(has_contiguous_columns(b) ? 1 : 2) >= shortest_run;
}

void thin_gemm(const op::Matmul& args) {
  const DType dtype = args.b.dtype();
  if (dtype == DType::f32) return multiply_thin<float>(args);
  dtype == DType::bf16 ? multiply_thin<BFloat16>(args) : multiply_thin<Half>(args);
}

}  // namespace tessera::detail::cpu
