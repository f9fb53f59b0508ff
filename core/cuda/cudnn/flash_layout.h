#pragma once

#include <algorithm>
#include <cstdint>

#include "core/array/array.h"
#include "core/cuda/runtime/plan_cache.h"

// Layouts of the arrays of attention, which are [B, H, L, D] with a last stride of 1.
namespace tessera::detail::cuda {

/// The same array, with the strides that a batch or a head count of 1 would have if there were more. cuDNN checks them.
inline Array with_plain_strides(const Array& array) {
  Shape strides = array.strides();
  if (array.size(1) == 1) strides[1] = array.size(3);
  if (array.size(0) == 1) strides[0] = std::max(array.size(1) * strides[1], array.size(2) * strides[2]);
  return array.as_strided(array.shape(), strides, array.offset());
}

/// Whether flash attention can use the array in place: 16-bit, with rows that 128-bit loads can read.
inline bool fits_flash(const Array& array) {
  constexpr int64_t vector = vector_bytes / 2;
  if (!is_16_bit(array.dtype()) || alignment_of(array) < vector_bytes || array.size(3) % vector != 0) return false;
  for (int dim = 0; dim < 3; ++dim) {
    if (array.size(dim) > 1 && (array.stride(dim) < array.size(3) || array.stride(dim) % vector != 0)) return false;
  }
  return true;
}

}  // namespace tessera::detail::cuda
