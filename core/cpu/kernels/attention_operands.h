#pragma once

#include "core/array/array.h"
#include "core/cpu/gemm/packing.h"

// The copies that attention's products read. A copy holds steps, as terms.h defines them. If the product's sums run
// along the rows of the original, each row becomes a row of steps. If they run across the rows, each step is a row.
namespace tessera::detail::cpu {

/// A thread's own matrix.
template <class T>
struct Rows {
  T* data = nullptr;
  int64_t pitch = 0;

  T* row(int64_t index) const { return data + index * pitch; }
  Matrix<T> from(int64_t index, int64_t column = 0) const { return {row(index) + column, pitch, 1}; }
};

/// One head's matrix in an array [B, H, rows, columns].
template <class Terms, class S = typename Terms::Element, class T = Wide<S>>
struct HeadMatrix {
  S* data;
  int64_t row_stride;
  int64_t columns;

  HeadMatrix(const Array& array, int64_t head)
      : data(array.data<S>() + head / array.size(1) * array.stride(0) + head % array.size(1) * array.stride(1)),
        row_stride(array.stride(2)),
        columns(array.size(3)) {}

  S* row(int64_t index) const { return data + index * row_stride; }

  void read_along(Rows<T> out, int64_t first, int64_t count) const {
    pack_rows<Terms>({row(first), row_stride}, count, columns, out.data, out.pitch);
  }

  void read_across(Rows<T> out, int64_t first, int64_t count) const {
    for (int64_t i = 0; i < count; i += Terms::per_step) {
      for_each_vector<T>(columns, [=, source = row(first + i), stride = row_stride](int64_t column, auto width) {
        store(out.row(i / Terms::per_step) + column, Terms::load_across(source + column, stride, count - i, width));
      });
    }
  }

  /// Each of the first `count` rows becomes a column of steps.
  void read_transposed(Rows<T> out, int64_t count) const {
    if constexpr (Terms::per_step == 1) {
      transpose(out.data, out.pitch, data, row_stride, count, columns);
    } else {
      for (int64_t first = 0; first < count; first += lanes<T>)
        pack_columns<Terms>(data, lane_rows<T>(first, count, row_stride), columns, out.data + first, out.pitch);
    }
  }

  void write(Rows<T> values, int64_t first, int64_t count) const {
    for (int64_t i = 0; i < count; ++i) copy_row(row(first + i), values.row(i), columns);
  }
};

/// Turns the values from `begin`, which starts a step, to `end` into steps, in place.
template <class Terms, class T>
void round_along([[maybe_unused]] T* row, [[maybe_unused]] int64_t begin, [[maybe_unused]] int64_t end) {
  if constexpr (Terms::per_step == 2) {
    for_each_vector<BFloat16>(end - begin, [=](int64_t i, auto width) {
      const T* values = row + begin + i;
      const Vector<T> steps = Terms::round_along(load(values, std::min<int64_t>(width, lanes<T>)),
                                                 load(values + lanes<T>, std::max<int64_t>(width - lanes<T>, 0)));
      store(row + (begin + i) / 2, steps, steps_for<Terms>(width));
    });
  }
}

/// Makes a row of steps from two rows of values. The second may be null, and `out` may be either.
template <class Terms, class T>
void round_across(T* out, const T* first, const T* second, int64_t begin, int64_t end) {
  for_each_vector<T>(end - begin, [=](int64_t i, auto width) {
    const Vector<T> other = second == nullptr ? Vector<T>{} : load(second + begin + i, width);
    store(out + begin + i, Terms::round_across(load(first + begin + i, width), other), width);
  });
}

}  // namespace tessera::detail::cpu
