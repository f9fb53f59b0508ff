#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/cpu/gemm/gemm.h"
#include "core/cpu/simd.h"

namespace tessera::detail::cpu {

/// The cache lines that will be needed next. A kernel prefetches them a few at a time between its multiplications,
/// because a long burst would stall the kernel's own loads.
class Lookahead {
 public:
  /// Visits the lines at an even pace, and so may repeat them or leave out the last.
  class Cursor {
   public:
    Cursor(const char* const* lines, int64_t count, int64_t reads, int64_t steps)
        : lines_(lines),
          reads_(reads << fraction_bits),
          burst_(std::clamp<int64_t>((count + steps - 1) / std::max<int64_t>(steps, 1), 1, longest_burst)),
          step_((std::min(count, steps * burst_) << fraction_bits) / std::max<int64_t>(steps * burst_, 1)) {}

    void advance() {
      int64_t left = longest_burst == 1 ? 1 : burst_;
      do {
        const char* line = lines_[position_ >> fraction_bits];
        position_ < reads_ ? __builtin_prefetch(line, 0, 2) : prefetch_to_write(line);
        position_ += step_;
      } while (--left > 0);
    }

   private:
    static constexpr int fraction_bits = 20;
    /// With AVX-512, a short sum is over before single lines could fetch what an optimizer's update needs.
    static constexpr int64_t longest_burst = vector_bytes == 64 ? 4 : 1;

    /// Also takes the line away from other cores that have read it, which a store would otherwise wait for.
    static void prefetch_to_write(const char* line) {
#ifdef __x86_64__
      // The x86-64 levels do not promise this instruction, but a processor that lacks it ignores it.
      asm volatile("prefetchw (%0)" : : "r"(line));
#else
      __builtin_prefetch(line, 1);
#endif
    }

    const char* const* lines_;
    int64_t reads_;
    int64_t burst_;
    int64_t step_;
    int64_t position_ = 0;
  };

  Lookahead() { lines_[0] = reinterpret_cast<const char*>(this); }

  void clear() { count_ = 0; }
  /// The lines so far will only be read. Those that are added next will be written.
  void start_writes() { reads_ = count_; }

  /// Adds share number `part` of a matrix that is divided into `parts`.
  template <class T>
  void add(Matrix<T> matrix, int64_t rows, int64_t columns, int64_t part = 0, int64_t parts = 1) {
    if (matrix.column_stride != 1) {
      matrix = matrix.transposed();
      std::swap(rows, columns);
    }
    const int64_t bytes = columns * int64_t{sizeof(T)};
    int64_t count = count_;
    for (int64_t row = rows * part / parts, end = rows * (part + 1) / parts; row < end; ++row) {
      const auto* start = reinterpret_cast<const char*>(matrix.from(row, 0).data);
      const auto skipped = static_cast<int64_t>(reinterpret_cast<uintptr_t>(start) % line_bytes);
      const int64_t lines = (skipped + bytes + line_bytes - 1) / line_bytes;
      if (count + lines > capacity) break;
      // Whole groups are written, which vectorises. The next row overwrites the excess.
      for (int64_t line = 0; line < lines; line += group) {
        for (int64_t i = 0; i < group; ++i) lines_[count + line + i] = start + (line + i) * line_bytes;
      }
      count += lines;
    }
    count_ = count;
  }

  /// For at most `steps` calls of `advance`.
  Cursor cursor(int64_t steps) const { return {lines_.data(), count_, count_ > reads_ ? reads_ : capacity, steps}; }

 private:
  static constexpr int64_t line_bytes = 64;
  static constexpr int64_t capacity = vector_bytes == 64 ? 2560 : 1024;
  static constexpr int64_t group = 4;

  std::array<const char*, capacity + group> lines_;
  int64_t count_ = 0;
  int64_t reads_ = 0;
};

}  // namespace tessera::detail::cpu
