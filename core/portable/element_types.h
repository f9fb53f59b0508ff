#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/portable/element.h"

// From a dtype known at run time to a template argument: each function calls `body.template operator()<T>()`.
namespace tessera::detail {

/// Instantiates `body` only for the dtypes that `Accepts` holds for, and throws for the others.
template <bool (*Accepts)(DType), class Body>
void with_element_if(DType dtype, const Body& body) {
  switch (dtype) {
#define TESSERA_CASE(id, Element, ...)                                            \
  case DType::id:                                                                 \
    if constexpr (Accepts(DType::id)) return body.template operator()<Element>(); \
    break;
    TESSERA_DTYPES(TESSERA_CASE)
#undef TESSERA_CASE
  }
  fail_unsupported("this kernel", dtype);
}

constexpr bool is_any_dtype(DType /*dtype*/) { return true; }
constexpr bool is_compute_type(DType dtype) { return compute_type(dtype) == dtype; }

template <class Body>
void with_element(DType dtype, const Body& body) {
  with_element_if<is_any_dtype>(dtype, body);
}

template <class Body>
void with_floating_element(DType dtype, const Body& body) {
  with_element_if<is_floating_point>(dtype, body);
}

/// The type that arithmetic on `dtype` runs in: float, double or int64_t.
template <class Body>
void with_compute_type(DType dtype, const Body& body) {
  with_element_if<is_compute_type>(compute_type(dtype), body);
}

/// The unsigned integer of the dtype's size, for code that only moves elements.
template <class Body>
void with_element_bits(DType dtype, const Body& body) {
  const size_t size = element_size(dtype);
  if (size == 8) return body.template operator()<uint64_t>();
  if (size == 4) return body.template operator()<uint32_t>();
  if (size == 2) return body.template operator()<uint16_t>();
  if (size == 1) return body.template operator()<uint8_t>();
  fail_unsupported("this kernel", dtype);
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
