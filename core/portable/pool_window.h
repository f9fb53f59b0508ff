#pragma once

#include <cstdint>

#include "core/portable/is_nan.h"

namespace tessera::detail {

/// The indices [begin, end).
struct IndexRange {
  int64_t begin;
  int64_t end;
};

/// The pooling windows along the height or the width. `op::PoolGeometry` explains the fields.
struct PoolAxis {
  int64_t input_size;
  int64_t output_size;
  int64_t kernel;
  int64_t stride;
  int64_t padding;
  bool adaptive;
  bool count_include_pad;

  /// The inputs that an output reads; never empty.
  TESSERA_HOST_DEVICE IndexRange window(int64_t output) const {
    if (adaptive) {
      return {output * input_size / output_size, ((output + 1) * input_size + output_size - 1) / output_size};
    }
    const int64_t begin = output * stride - padding;
    return {begin < 0 ? 0 : begin, begin + kernel > input_size ? input_size : begin + kernel};
  }

  /// This axis's factor of an average's divisor. What overhangs the padding never counts.
  TESSERA_HOST_DEVICE int64_t divisor(int64_t output) const {
    if (adaptive || !count_include_pad) {
      const IndexRange inputs = window(output);
      return inputs.end - inputs.begin;
    }
    const int64_t room = input_size + 2 * padding - output * stride;
    return room < kernel ? room : kernel;
  }

  /// The outputs whose windows hold an input; `end <= begin` when there are none.
  TESSERA_HOST_DEVICE IndexRange outputs_reading(int64_t input) const {
    if (adaptive) {
      return {input * output_size / input_size, ((input + 1) * output_size + input_size - 1) / input_size};
    }
    const int64_t padded = input + padding;
    const int64_t end = padded / stride + 1;
    return {padded < kernel ? 0 : (padded - kernel) / stride + 1, end < output_size ? end : output_size};
  }
};

struct PoolAxes {
  PoolAxis rows;
  PoolAxis columns;
};

/// From an `op::PoolGeometry` and the arrays x and y.
template <class Geometry, class Images>
PoolAxes pool_axes(const Geometry& pool, const Images& x, const Images& y) {
  return {{x.size(2), y.size(2), pool.kernel.height, pool.stride.height, pool.padding.height, pool.adaptive,
           pool.count_include_pad},
          {x.size(3), y.size(3), pool.kernel.width, pool.stride.width, pool.padding.width, pool.adaptive,
           pool.count_include_pad}};
}

/// The larger value, or NaN if either is.
template <class T>
TESSERA_HOST_DEVICE T pool_max(T best, T value) {
  return value > best || is_nan(value) ? value : best;
}

/// Whether `value` could be what gave a window its `maximum`.
template <class T>
TESSERA_HOST_DEVICE bool is_pool_max(T value, T maximum) {
  return value == maximum || is_nan(value);
}

}  // namespace tessera::detail
