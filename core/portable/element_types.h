#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/portable/element.h"

// From a dtype known at run time to a template argument: each function calls `body.template operator()<T>()`.
namespace tessera::detail {

template <class Body>
void with_floating_element(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::f64:
      return body.template operator()<double>();
    case DType::f32:
      return body.template operator()<float>();
    case DType::f16:
      return body.template operator()<Half>();
    default:
      return body.template operator()<BFloat16>();
  }
}

template <class Body>
void with_element(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::i64:
      return body.template operator()<int64_t>();
    case DType::i32:
      return body.template operator()<int32_t>();
    case DType::u8:
      return body.template operator()<uint8_t>();
    case DType::boolean:
      return body.template operator()<bool>();
    default:
      return with_floating_element(dtype, body);
  }
}

/// For f32, f64 or i64.
template <class Body>
void with_compute_type(DType compute, const Body& body) {
  if (compute == DType::f32) return body.template operator()<float>();
  if (compute == DType::f64) return body.template operator()<double>();
  body.template operator()<int64_t>();
}

/// The unsigned integer of the dtype's size, for code that only moves elements.
template <class Body>
void with_element_bits(DType dtype, const Body& body) {
  switch (element_size(dtype)) {
    case 8:
      return body.template operator()<uint64_t>();
    case 4:
      return body.template operator()<uint32_t>();
    case 2:
      return body.template operator()<uint16_t>();
    default:
      return body.template operator()<uint8_t>();
  }
}

/// The representation of `value` in a dtype, in the low bits.
template <class Value>
uint64_t element_bits(Value value, DType dtype) {
  uint64_t bits = 0;
  with_element(dtype, [&]<class T>() {
    const T element = convert<T>(value);
    std::memcpy(&bits, &element, sizeof(T));
  });
  return bits;
}

/// The type that arithmetic on a floating element type runs in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

}  // namespace tessera::detail
