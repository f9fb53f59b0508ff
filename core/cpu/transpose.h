#pragma once

#include <cstdint>

namespace tessera::detail::cpu {

/// out[j][i] = source[i][j] for a source of `rows` by `columns`, keeping every bit. T is float or double, and the
/// strides are those between rows.
template <class T>
void transpose(T* out, int64_t out_stride, const T* source, int64_t source_stride, int64_t rows, int64_t columns);

}  // namespace tessera::detail::cpu
