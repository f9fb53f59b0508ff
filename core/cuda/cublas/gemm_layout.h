#pragma once

#include <cstdint>

#include "core/array/array.h"
#include "core/cuda/runtime/plan_cache.h"

namespace tessera::detail::cuda {

/// A batch of matrices as column-major BLAS sees their memory. Read that way a row-major matrix is its own transpose,
/// so out = a b is computed, with no copy, as out' = b' a'.
struct BlasMatrix {
  int64_t rows;
  int64_t columns;
  int64_t leading;
  int64_t batch_stride;
  bool transpose;     ///< Whether BLAS must transpose what it sees to get the array's transpose.
  int64_t alignment;  ///< In bytes, of every matrix in the batch.
};

/// `array` is [B, R, C] and meets the contract of op::Matmul.
inline BlasMatrix as_blas_matrix(const Array& array) {
  constexpr int64_t best_alignment = 256;
  const int64_t batch_stride = array.size(0) == 1 ? 0 : array.stride(0);
  const int64_t alignment =
      alignment_of(batch_stride * element_size(array.dtype()), alignment_of(array, best_alignment));
  // Both strides can be 1, and then only one reading has a legal leading dimension.
  if (array.stride(2) == 1 && array.stride(1) >= array.size(2)) {
    return {array.size(2), array.size(1), array.stride(1), batch_stride, false, alignment};
  }
  return {array.size(1), array.size(2), array.stride(2), batch_stride, true, alignment};
}

}  // namespace tessera::detail::cuda
