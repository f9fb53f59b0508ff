#pragma once

#include "core/array/array.h"
#include "core/cpu/gemm/gemm.h"

namespace tessera::detail::cpu {

/// The right operand of many products, packed once into panels of columns that are read in order.
template <class T>
class PanelMatrix {
 public:
  PanelMatrix(const Matrix<T>& matrix, int64_t depth, int64_t columns);

  /// out = a matrix + addend, on the calling thread, for dense `a` [rows, depth] and `out` [rows, columns]. The addend
  /// is optional and has contiguous rows. It may be `out` itself, or repeat one row.
  void multiply(const T* a, int64_t rows, T* out, const Matrix<T>& addend = {}) const;

 private:
  int64_t depth_;
  int64_t columns_;
  Array memory_;
  T* panels_;
};

}  // namespace tessera::detail::cpu
