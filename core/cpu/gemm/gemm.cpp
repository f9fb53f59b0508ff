#include "core/cpu/gemm/gemm.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "core/cpu/baseline/product_grid.h"
#include "core/cpu/gemm/packing.h"
#include "core/cpu/gemm/small_gemm.h"
#include "core/cpu/gemm/strip_kernel.h"
#include "core/cpu/kernels/tile.h"
#include "core/cpu/parallel.h"
#include "core/cpu/transpose.h"

// The blocking of Goto and van de Geijn (2008), for a row-major output. A block of `b` is packed to stay in the L2
// cache, and each strip of `a` stays in the L1 cache while it is multiplied by that block. Meanwhile the kernel
// prefetches the next strip and the next block, so nothing waits long for memory.
//
// Threads share nothing: each takes a patch of the output and packs what that needs. Unfinished sums stay in the
// thread's own memory, because passing over the output many times makes the cores' prefetchers fight for its edges.
namespace tessera::detail::cpu {
namespace {

using strips::row_unit;
using strips::tile_rows;

constexpr int64_t kibibyte = 1024;
constexpr int64_t most_bytes_of_sums = 768 * kibibyte;
/// The last strips of a block prefetch the next block. Earlier, it would crowd the cache or leave it again.
constexpr int64_t prefetching_strips = 16;
/// An `a` with contiguous columns is packed this many strips at a time, so that each of its cache lines is read once.
constexpr int64_t strips_per_group = 96 / tile_rows;
/// In multiply-adds. The operands of less work are likely to be in the cache already.
constexpr int64_t least_work_to_prefetch = int64_t{1} << 20;
/// For each thread. The time of less work says little about its speed.
constexpr int64_t least_work_to_time = int64_t{1} << 23;

constexpr int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

/// The size of the fewest equal parts of at most `most`, in whole units.
int64_t even_share(int64_t count, int64_t most, int64_t unit) {
  return count <= most ? count : round_up(ceil_div(count, ceil_div(count, most / unit * unit)), unit);
}

/// Memory that the calling thread keeps for its products, at most 1.25 MiB. Threads cannot allocate arrays.
void* workspace(size_t size) {
  struct alignas(64) Line {
    std::array<std::byte, 64> bytes;
  };
  thread_local std::vector<Line> lines;
  if (size > lines.size() * sizeof(Line)) lines = std::vector<Line>(size / sizeof(Line) + 1);
  return lines.data();
}

/// A turned product, which is computed as its transpose, has a bias for each row.
enum class BiasOf : uint8_t { columns, rows };

/// One thread's patch of a product.
template <class Terms, class T = typename Terms::Element>
class BlockedProduct {
 public:
  /// `rows_before` are those of the earlier products of a batch.
  BlockedProduct(const Product<T>& product, const Patch& patch, const Epilogue* epilogue, int64_t rows_before,
                 BiasOf bias_of)
      : p_(product), patch_(patch), epilogue_(epilogue), rows_before_(rows_before), bias_of_(bias_of) {
    const int64_t b_size = ceil_div(columns_, width) * panel_stride_;
    const int64_t a_size = a_by_rows_ ? tile_rows * strips::row_pitch : 2 * group_size_;
    const int64_t sums_size = (depth_ < p_.k ? rows_ : tile_rows) * sums_stride_;
    packed_b_ = static_cast<Sum*>(workspace((b_size + a_size + sums_stride_ + sums_size) * sizeof(Sum)));
    packed_a_ = packed_b_ + b_size;
    next_group_ = a_by_rows_ ? nullptr : packed_a_ + group_size_;
    bias_ = packed_a_ + a_size;
    sums_ = bias_ + sums_stride_;
  }

  void run() {
    std::optional<Block> block = block_at(patch_.top, patch_.left, 0);
    if (!a_by_rows_) pack_group({&*block, 0}, 0, 1);
    while (block) {
      const std::optional<Block> next = block_after(*block);
      multiply_block(*block, next ? &*next : nullptr);
      block = next;
    }
  }

 private:
  using Sum = Wide<T>;
  static constexpr int64_t width = strips::tile_columns<Sum>;
  static constexpr int64_t column_pitch = strips::column_pitch<Sum>;
  static constexpr int64_t per_step = Terms::per_step;
  static constexpr int64_t sum_bytes = sizeof(Sum);
  static constexpr bool reads_rows_in_place = strips::takes_any_row_stride && std::is_same_v<T, Sum>;

  /// Some of the terms of a patch's sums.
  struct Block : Patch {
    int64_t first;
    int64_t depth;
  };

  /// A strip by its number, or the group that starts with it. Past the end of the patch, there is no block.
  struct Place {
    const Block* block;
    int64_t strip;
  };

  Block block_at(int64_t top, int64_t left, int64_t first) const {
    return {{top, std::min(rows_, patch_.top + patch_.rows - top), left,
             std::min(columns_, patch_.left + patch_.columns - left)},
            first,
            std::min(depth_, p_.k - first)};
  }

  std::optional<Block> block_after(const Block& block) const {
    if (!is_last(block)) return block_at(block.top, block.left, block.first + depth_);
    if (block.left + columns_ < patch_.left + patch_.columns) return block_at(block.top, block.left + columns_, 0);
    if (block.top + rows_ < patch_.top + patch_.rows) return block_at(block.top + rows_, patch_.left, 0);
    return std::nullopt;
  }

  bool is_last(const Block& block) const { return block.first + block.depth == p_.k; }
  Patch in_batch(const Patch& patch) const { return {rows_before_ + patch.top, patch.rows, patch.left, patch.columns}; }

  /// The shortest kernel has too few sums to hide the latency of an addition, so two middling strips replace a tall one
  /// and a short one.
  static Patch strip_at(const Block& block, int64_t number) {
    const auto edge = [&](int64_t index) {
      const int64_t rest = block.rows - index * tile_rows;
      if (rest <= 0) return block.rows;
      return index * tile_rows - (index > 0 && rest <= row_unit ? row_unit : 0);
    };
    return {block.top + edge(number), edge(number + 1) - edge(number), block.left, block.columns};
  }

  static int64_t strips_in(const Block& block) { return ceil_div(block.rows, tile_rows); }

  void multiply_block(const Block& block, const Block* next) {
    pack_block(block);
    const int64_t count = strips_in(block);
    const int64_t prefetching = std::min(count, prefetching_strips);
    const auto place_of = [&](int64_t number) { return number < count ? Place{&block, number} : Place{next, 0}; };
    for (int64_t number = 0; number < count; ++number) {
      const Patch strip = strip_at(block, number);
      const Place below = place_of(number + 1);
      // Each strip of a group prefetches and packs a share of the next group.
      const int64_t share = number % strips_per_group;
      const int64_t shares = std::min(strips_per_group, count - (number - share));
      const Place group = place_of(number - share + shares);
      if (prefetches_) {
        lookahead_.clear();
        a_by_rows_ ? prefetch_a(below, 1, 0, 1) : prefetch_a(group, strips_per_group, share, shares);
        if (next != nullptr && count - number <= prefetching) {
          lookahead_.add(p_.b.from(next->first, next->left), next->depth, next->columns, prefetching - (count - number),
                         prefetching);
        }
        lookahead_.start_writes();
        if (epilogue_ != nullptr && is_last(block)) epilogue_->prefetch(in_batch(strip), lookahead_);
        if (below.block != nullptr) prefetch_out(*below.block, strip_at(*below.block, below.strip));
      }
      if (!a_by_rows_ && share == 0) std::swap(packed_a_, next_group_);
      add_terms(block, strip, share);
      if (!a_by_rows_ && group.block != nullptr) pack_group(group, share, shares);
    }
  }

  void pack_block(const Block& block) const {
    const Matrix<T> b = p_.b.from(block.first, block.left);
    if (b.column_stride == 1) {
      pack_panels<Terms, width>(b, block.depth, block.columns, packed_b_, panel_stride_);
    } else {
      pack_panels_transposing<Terms, width>(b, block.depth, block.columns, packed_b_, panel_stride_);
    }
    if (block.first > 0) return;
    if (p_.bias == nullptr || bias_of_ == BiasOf::rows) {
      std::fill_n(bias_, block.columns, Sum(0));
    } else {
      copy_row(bias_, p_.bias + block.left, block.columns);
    }
  }

  /// Packs a share of the terms of a group. Each strip gets `column_pitch` rows, as far as `a` has them.
  void pack_group(const Place& group, int64_t share, int64_t shares) const {
    const Block& block = *group.block;
    const int64_t count = std::min(strips_per_group, strips_in(block) - group.strip);
    std::array<int64_t, strips_per_group> tops{};
    for (int64_t i = 0; i < count; ++i) tops[i] = strip_at(block, group.strip + i).top;
    const int64_t step = steps_for<Terms>(block.depth) * share / shares;
    const int64_t end = std::min(block.depth, steps_for<Terms>(block.depth) * (share + 1) / shares * per_step);
    pack_strips<Terms, column_pitch>(p_.a.from(0, block.first + step * per_step), p_.m, end - step * per_step,
                                     std::span(tops.data(), count), next_group_ + step * column_pitch, strip_stride_);
  }

  /// Prefetches a share of at most `count` strips.
  void prefetch_a(const Place& place, int64_t count, int64_t share, int64_t shares) {
    if (place.block == nullptr) return;
    const Block& block = *place.block;
    const int64_t top = strip_at(block, place.strip).top;
    const int64_t end = strip_at(block, place.strip + count).top;
    lookahead_.add(p_.a.from(top, block.first), end - top, block.depth, share, shares);
  }

  void prefetch_out(const Block& block, const Patch& strip) {
    if (p_.out != nullptr && (is_last(block) || (block.first == 0 && p_.accumulate))) {
      lookahead_.add(Matrix<Sum>{p_.out, p_.out_stride}.from(strip.top, strip.left), strip.rows, strip.columns);
    }
  }

  /// Adds the block's terms to the sums of one of its strips, which is number `in_group` of its group.
  void add_terms(const Block& block, const Patch& patch, int64_t in_group) const {
    Sum* const sums = sums_ + (depth_ < p_.k ? patch.top - block.top : 0) * sums_stride_;
    Sum* const out = p_.out == nullptr ? nullptr : p_.out + patch.top * p_.out_stride + patch.left;
    Matrix<Sum> addend{sums, sums_stride_};
    if (block.first == 0 && p_.bias != nullptr && bias_of_ == BiasOf::rows) {
      for (int64_t r = 0; r < patch.rows; ++r) {
        std::fill_n(sums + r * sums_stride_, patch.columns, static_cast<Sum>(p_.bias[patch.top + r]));
      }
    } else if (block.first == 0 && p_.bias != nullptr && p_.accumulate) {
      for (int64_t r = 0; r < patch.rows; ++r) {
        for (int64_t i = 0; i < patch.columns; ++i) sums[r * sums_stride_ + i] = out[r * p_.out_stride + i] + bias_[i];
      }
    } else if (block.first == 0) {
      addend = p_.accumulate ? Matrix<Sum>{out, p_.out_stride} : Matrix<Sum>{bias_, 0};
    }
    const bool stores = is_last(block) && out != nullptr;
    strips::Strip<Sum> strip{.rows = patch.rows,
                             .columns = patch.columns,
                             .steps = steps_for<Terms>(block.depth),
                             .a = {packed_a_, strips::row_pitch},
                             .b = packed_b_,
                             .panel_stride = panel_stride_,
                             .addend = addend,
                             .out = stores ? out : sums,
                             .out_stride = stores ? p_.out_stride : sums_stride_};
    const Lookahead::Cursor ahead =
        lookahead_.cursor(ceil_div(patch.columns, width) * (strip.steps / strips::steps_per_prefetch));
    if (a_by_rows_) {
      multiply_rows(strip, p_.a.from(patch.top, block.first), block.depth, ahead);
    } else {
      strip.a = {packed_a_ + in_group * strip_stride_, 1, column_pitch};
      strips::multiply<Terms, false>(strip, ahead);
    }
    if (epilogue_ != nullptr && is_last(block)) epilogue_->finish(in_batch(patch), strip.out, strip.out_stride);
  }

  void multiply_rows(strips::Strip<Sum>& strip, const Matrix<T>& a, int64_t depth, Lookahead::Cursor ahead) const {
    if constexpr (reads_rows_in_place) {
      if (strip.rows % row_unit == 0) {
        strip.a = a;
        return strips::multiply<Terms, true>(strip, ahead);
      }
    }
    pack_rows<Terms>(a, strip.rows, depth, packed_a_, strips::row_pitch);
    // The kernel multiplies these rows too, and stale subnormal values would slow it down.
    for (int64_t r = strip.rows; r % row_unit != 0; ++r) {
      std::fill_n(packed_a_ + r * strips::row_pitch, strip.steps, Sum(0));
    }
    strips::multiply<Terms, true>(strip, ahead);
  }

  const Product<T>& p_;
  Patch patch_;
  const Epilogue* epilogue_;
  int64_t rows_before_;
  BiasOf bias_of_;
  bool a_by_rows_ = p_.a.column_stride == 1;
  bool prefetches_ = patch_.rows * patch_.columns * p_.k >= least_work_to_prefetch;

  // The sizes of a block, as measured with AVX2; no others were faster with AVX-512. Its depth sets the order of the
  // sums, so that must not depend on the patch. A `b` with contiguous columns is read best in long runs. Deep blocks
  // are narrow, which only an `a` that needs no packing can afford. Two groups of an `a` with contiguous columns must
  // fit in the L2 cache beside the block.
  bool prefers_deep_blocks_ = a_by_rows_ && p_.b.column_stride != 1;
  bool is_deepest_ = prefers_deep_blocks_ && reads_rows_in_place;
  int64_t most_depth_ = per_step * (is_deepest_ ? strips::most_steps : (a_by_rows_ ? 256 : 192));
  int64_t depth_ =
      p_.k <= most_depth_ ? p_.k : even_share(p_.k, prefers_deep_blocks_ ? most_depth_ : 128 * per_step, 16 * per_step);
  int64_t steps_ = steps_for<Terms>(depth_);
  int64_t block_bytes_ = (is_deepest_ ? 192 : 256) * kibibyte;
  int64_t columns_ =
      even_share(patch_.columns, std::min(Epilogue::most_columns, block_bytes_ / sum_bytes / steps_), width);
  int64_t sums_stride_ = round_up(columns_, width);
  int64_t rows_ =
      depth_ < p_.k ? even_share(patch_.rows, most_bytes_of_sums / sum_bytes / sums_stride_, tile_rows) : patch_.rows;
  int64_t panel_stride_ = steps_ * width;
  /// The extra columns put the strips of a group in different sets of the cache.
  int64_t strip_stride_ = (steps_ + 2) * column_pitch;
  int64_t group_size_ = strips_per_group * strip_stride_;

  Sum* packed_a_;  ///< A strip by rows, or a group by columns.
  Sum* next_group_;
  Sum* packed_b_;
  Sum* bias_;  ///< Zeros if there is none.
  Sum* sums_;  ///< Those that are unfinished, or have no output to go to.
  Lookahead lookahead_;
};

/// Gives each thread one patch, of a size that suits its speed.
template <class Terms, class T>
void multiply_balanced(const Product<T>& product, const Grid& grid, const Epilogue* epilogue, BiasOf bias_of) {
  ThreadSpeeds& team = ThreadSpeeds::of_team();
  std::span<const double> speeds = team.first(grid.size());
  if (!grid.gains_from(speeds)) speeds = {};
  std::vector<double> rates(grid.size());
  parallel_for(grid.size(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t thread = begin; thread < end; ++thread) {
      const Patch patch = grid.patch(thread, speeds);
      if (patch.rows == 0 || patch.columns == 0) continue;
      const double start = omp_get_wtime();
      BlockedProduct<Terms>(product, patch, epilogue, 0, bias_of).run();
      rates[thread] = static_cast<double>(grid.work_of(patch)) / std::max(omp_get_wtime() - start, 1e-9);
    }
  });
  team.record(rates);
}

template <class Terms, class T>
void multiply_on_threads(const Products<T>& products, const Epilogue* epilogue, BiasOf bias_of) {
  const Product<T>& first = products.first;
  const int64_t count = products.count;
  constexpr int64_t width = strips::tile_columns<Wide<T>>;
  const int64_t threads = threads_for(count * first.m * round_up(first.n, width) * first.k, multiply_adds_per_thread);
  // Whole products need the least packing, so they are cut only as far as it takes to share them evenly.
  const Grid grid =
      Grid{first.m, first.n, row_unit, width}.divided(count >= 8 * threads ? 1 : threads / std::gcd(threads, count));
  const int64_t patches = grid.size();
  if (count == 1 && patches > 1 && first.m * first.n * first.k >= patches * least_work_to_time) {
    return multiply_balanced<Terms>(first, grid, epilogue, bias_of);
  }
  parallel_for(count * patches, std::max<int64_t>(count * patches / threads, 1), [&](int64_t begin, int64_t end) {
    for (int64_t job = begin; job < end; ++job) {
      const Product<T> product = products[job / patches];
      BlockedProduct<Terms>(product, grid.patch(job % patches), epilogue, job / patches * first.m, bias_of).run();
    }
  });
}

/// Stores the transpose of a product.
template <class T>
class Transposing final : public Epilogue {
 public:
  Transposing(T* out, int64_t out_stride) : out_(out), out_stride_(out_stride) {}

  void prefetch(const Patch& patch, Lookahead& lookahead) const override {
    lookahead.add(Matrix<T>{out_, out_stride_}.from(patch.left, patch.top), patch.columns, patch.rows);
  }

  void finish(const Patch& patch, const void* sums, int64_t stride) const override {
    transpose(out_ + patch.left * out_stride_ + patch.top, out_stride_, static_cast<const T*>(sums), stride, patch.rows,
              patch.columns);
  }

 private:
  T* out_;
  int64_t out_stride_;
};

/// A linear layer with a small batch would spend a tenth of its time on packing the weight. Turned, the product reads
/// the weight in place and packs the batch. The sums must be long enough to repay transposing them.
template <class T>
bool is_faster_turned(const Product<T>& p) {
  return strips::takes_any_row_stride && p.a.column_stride == 1 && p.b.column_stride != 1 && !p.accumulate &&
         p.m <= 128 && p.m % strips::tile_columns<T> == 0 && p.n >= 4 * p.m && p.k >= std::max<int64_t>(5 * p.m, 256);
}

}  // namespace

template <class T>
void gemm(const Product<T>& product) {
  BlockedProduct<WideTerms<T>>(product, {.rows = product.m, .columns = product.n}, nullptr, 0, BiasOf::columns).run();
}

template <class T>
void parallel_gemm(const Products<T>& products, const Epilogue* epilogue) {
  if constexpr (std::is_floating_point_v<T>) {
    if (const Product<T>& p = products.first; products.count == 1 && epilogue == nullptr && is_faster_turned(p)) {
      const Transposing<T> store(p.out, p.out_stride);
      const Product<T> turned{
          .m = p.n, .n = p.m, .k = p.k, .a = p.b.transposed(), .b = p.a.transposed(), .bias = p.bias};
      return multiply_on_threads<WideTerms<T>, T>({turned}, &store, BiasOf::rows);
    }
  }
  multiply_on_threads<WideTerms<T>>(products, epilogue, BiasOf::columns);
}

#ifdef TESSERA_HAS_PAIRED_TERMS
void paired_gemm(const Products<BFloat16>& products, const Epilogue* epilogue) {
  multiply_on_threads<PairedTerms>(products, epilogue, BiasOf::columns);
}
#endif

template void gemm(const Product<float>&);
template void gemm(const Product<double>&);
template void parallel_gemm(const Products<float>&, const Epilogue*);
template void parallel_gemm(const Products<double>&, const Epilogue*);
template void parallel_gemm(const Products<Half>&, const Epilogue*);
template void parallel_gemm(const Products<BFloat16>&, const Epilogue*);

}  // namespace tessera::detail::cpu
