#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <type_traits>

namespace tessera {

enum class DType : uint8_t { f64, f32, f16, bf16, i64, i32, u8, boolean };

constexpr size_t element_size(DType dtype) {
  if (dtype == DType::f64 || dtype == DType::i64) return 8;
  if (dtype == DType::f32 || dtype == DType::i32) return 4;
  return dtype == DType::f16 || dtype == DType::bf16 ? 2 : 1;
}

constexpr bool is_floating_point(DType dtype) { return dtype <= DType::bf16; }

/// The smallest type that holds both, by PyTorch's table.
DType promote_types(DType a, DType b);

std::string to_string(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);

namespace detail {

constexpr bool is_16_bit(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }

/// The type that arithmetic on `dtype` runs and accumulates in: f32, f64 or i64.
constexpr DType compute_type(DType dtype) {
  if (!is_floating_point(dtype)) return DType::i64;
  return dtype == DType::f64 ? DType::f64 : DType::f32;
}

template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, double>) {
    return DType::f64;
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::f32;
  } else if constexpr (std::is_same_v<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    return DType::u8;
  } else {
    static_assert(std::is_integral_v<T> && std::is_signed_v<T> && sizeof(T) >= 4,
                  "tensor elements are double, float, int64_t, int32_t, uint8_t or bool");
    return sizeof(T) == 8 ? DType::i64 : DType::i32;
  }
}

}  // namespace detail
}  // namespace tessera
