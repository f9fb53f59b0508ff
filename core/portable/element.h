#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "core/dtype.h"
#include "core/portable/host_device.h"

namespace tessera::detail {

/// IEEE binary16, for storage only. Conversions round to nearest, ties to even.
struct Half {
  uint16_t bits;

  Half() = default;
#ifdef __CUDACC__
  TESSERA_HOST_DEVICE explicit Half(float value) : bits(__half_as_ushort(__float2half_rn(value))) {}
  TESSERA_HOST_DEVICE operator float() const { return __half2float(__ushort_as_half(bits)); }
#else
  TESSERA_HOST_DEVICE explicit Half(float value) : bits(__builtin_bit_cast(uint16_t, static_cast<_Float16>(value))) {}
  TESSERA_HOST_DEVICE operator float() const { return static_cast<float>(__builtin_bit_cast(_Float16, bits)); }
#endif
};

/// The upper half of a float, for storage only. Conversions round to nearest, ties to even.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
#ifdef __CUDACC__
  TESSERA_HOST_DEVICE explicit BFloat16(float value) : bits(__bfloat16_as_ushort(__float2bfloat16_rn(value))) {}
  TESSERA_HOST_DEVICE operator float() const { return __bfloat162float(__ushort_as_bfloat16(bits)); }
#else
  TESSERA_HOST_DEVICE explicit BFloat16(float value) {
    const auto wide = __builtin_bit_cast(uint32_t, value);
    const uint32_t rounded = wide + 0x7fffU + ((wide >> 16U) & 1U);
    bits = static_cast<uint16_t>(value != value ? 0x7fc0U : rounded >> 16U);
  }
  TESSERA_HOST_DEVICE operator float() const { return __builtin_bit_cast(float, static_cast<uint32_t>(bits) << 16U); }
#endif
};

/// Converts between any two element types. Integers wrap, and any nonzero value is true.
template <class To, class From>
TESSERA_HOST_DEVICE To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_class_v<To> || std::is_class_v<From>) {
    if constexpr (std::is_class_v<To>) {
      return To(static_cast<float>(value));
    } else {
      return convert<To>(static_cast<float>(value));
    }
  } else if constexpr (std::is_floating_point_v<From> && sizeof(To) < 4 && !std::is_same_v<To, bool>) {
    return static_cast<To>(static_cast<int64_t>(value));
  } else {
    return static_cast<To>(value);
  }
}

/// Reads an element whose type is known only at run time.
template <class T>
TESSERA_HOST_DEVICE T load_as(const void* data, DType dtype, int64_t offset) {
  switch (dtype) {
#define TESSERA_CASE(id, Element, ...) \
  case DType::id:                      \
    return convert<T>(static_cast<const Element*>(data)[offset]);
    TESSERA_DTYPES(TESSERA_CASE)
#undef TESSERA_CASE
  }
  __builtin_unreachable();
}

template <class T>
TESSERA_HOST_DEVICE void store_as(void* data, DType dtype, int64_t offset, T value) {
  switch (dtype) {
#define TESSERA_CASE(id, Element, ...)                             \
  case DType::id:                                                  \
    static_cast<Element*>(data)[offset] = convert<Element>(value); \
    break;
    TESSERA_DTYPES(TESSERA_CASE)
#undef TESSERA_CASE
  }
}

}  // namespace tessera::detail
