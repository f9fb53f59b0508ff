#pragma once

#include <vector>

#include "core/cpu/kernels/tile.h"
#include "core/cpu/scratch.h"
#include "core/cpu/simd_wide.h"

// Building blocks for kernels on row-major matrices. Long sums move to a double at intervals, so their rounding error
// does not grow with their length. A row of S may be 16-bit, and is widened as it is read.
namespace tessera::detail::cpu {

/// How many rows repay waking a thread.
inline int64_t row_grain(int64_t columns) { return ceil_div(elements_per_thread, columns); }

/// The sum of `terms(first, width)` over the vectors of a row; lanes past `width` are ignored.
template <class T, class Terms>
[[gnu::always_inline]] inline T sum_over_row(int64_t count, const Terms& terms) {
  double total = 0;
  for (int64_t start = 0; start < count; start += tile_elements) {
    Vector<T> sums{};
    for_each_vector<T>(std::min(tile_elements, count - start), [&](int64_t first, auto width) {
      sums += keep_lanes(terms(start + first, width), width, T(0));
    });
    total += fold_lanes<T>(sums, [](auto a, auto b) { return a + b; });
  }
  return static_cast<T>(total);
}

template <class S>
Wide<S> row_sum(const S* row, int64_t count) {
  return sum_over_row<Wide<S>>(count, [&](int64_t i, auto width) { return load_wide(row + i, width); });
}

template <class R, class S>
Wide<S> row_dot(const R* a, const S* b, int64_t count) {
  return sum_over_row<Wide<S>>(
      count, [&](int64_t i, auto width) { return load_wide(a + i, width) * load_wide(b + i, width); });
}

template <class T>
void scale_row(T* row, int64_t count, T factor) {
  for_each_vector<T>(count, [=](int64_t i, auto width) { store(row + i, load(row + i, width) * factor, width); });
}

/// Passes NaN on.
template <class S>
Wide<S> row_max(const S* row, int64_t count) {
  using T = Wide<S>;
  // NaN is tracked apart, which keeps each step's dependence on the last to one instruction.
  Vector<T> best = splat(-infinity<T>);
  Vector<T> nans = best;
  for_each_vector<T>(count, [&](int64_t i, auto width) {
    const Vector<T> values = keep_lanes(load_wide(row + i, width), width, -infinity<T>);
    best = values > best ? values : best;
    nans = is_nan(values) ? values : nans;
  });
  return fold_lanes<T>(larger(nans, best), larger);
}

/// The sum of exp(row - shift). The terms go to `out`, if given, which may be `row`.
template <class S>
Wide<S> sum_of_exponentials(const S* row, int64_t count, Wide<S> shift, Wide<S>* out = nullptr) {
  using T = Wide<S>;
  return sum_over_row<T>(count, [&](int64_t i, auto width) {
    const Vector<T> terms = exp_lanes<T>(keep_lanes(load_wide(row + i, width) - shift, width, T(0)));
    if (out != nullptr) store(out + i, terms, width);
    return terms;
  });
}

/// Sums over rows, on all threads: `add_row(row, sums)` adds that row's terms to the `width` values at `sums`.
template <class T, class AddRow>
std::vector<double> sum_over_rows(int64_t rows, int64_t width, const AddRow& add_row) {
  constexpr int64_t rows_per_partial = 64;
  const int threads = threads_for(rows, row_grain(width));
  const ThreadScratch<T> partials(threads, width);
  const ThreadScratch<double> totals(threads, width);
  for_each_part(threads, rows, [&](int part, int64_t begin, int64_t end) {
    T* partial = partials[part];
    double* total = totals[part];
    std::fill_n(total, width, 0.0);
    for (int64_t first = begin; first < end; first += rows_per_partial) {
      std::fill_n(partial, width, T(0));
      for (int64_t row = first; row < std::min(end, first + rows_per_partial); ++row) add_row(row, partial);
      for (int64_t i = 0; i < width; ++i) total[i] += partial[i];
    }
  });
  std::vector<double> sums(width);
  for (int part = 0; part < threads; ++part) {
    for (int64_t i = 0; i < width; ++i) sums[i] += totals[part][i];
  }
  return sums;
}

}  // namespace tessera::detail::cpu
