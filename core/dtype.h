#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>
#include <type_traits>

namespace tessera {

/// The type of a tensor's elements.
enum class DType : uint8_t { f64, f32, f16, bf16, i64, i32, u8, boolean };

namespace detail {

struct Half;
struct BFloat16;

// Everything that is known about each dtype. A dtype's place in the enum or in this table means nothing.
//
// X(dtype, C++ element type, the fields of DTypeTraits in order)
// clang-format off
#define TESSERA_DTYPES(X)                                                                       \
  /* dtype   element   name    safetensors  size  category  signed  digits  exponent  compute */ \
  X(f64,     double,   "f64",  "F64",       8,    floating, true,   53,     11,       f64)       \
  X(f32,     float,    "f32",  "F32",       4,    floating, true,   24,     8,        f32)       \
  X(f16,     Half,     "f16",  "F16",       2,    floating, true,   11,     5,        f32)       \
  X(bf16,    BFloat16, "bf16", "BF16",      2,    floating, true,   8,      8,        f32)       \
  X(i64,     int64_t,  "i64",  "I64",       8,    integer,  true,   63,     0,        i64)       \
  X(i32,     int32_t,  "i32",  "I32",       4,    integer,  true,   31,     0,        i64)       \
  X(u8,      uint8_t,  "u8",   "U8",        1,    integer,  false,  8,      0,        i64)       \
  X(boolean, bool,     "bool", "BOOL",      1,    boolean,  false,  1,      0,        i64)
// clang-format on

/// In the order of promotion: an operation on two categories gives the later one.
enum class DTypeCategory : uint8_t { boolean, integer, floating };

struct DTypeTraits {
  std::string_view name;
  std::string_view safetensors_name;
  size_t size;
  DTypeCategory category;
  bool is_signed;
  int digits;  ///< The bits of precision, without the sign, as `std::numeric_limits` counts them.
  int exponent_bits;
  DType compute;  ///< The type that arithmetic runs and accumulates in: f32, f64 or i64.
};

// Whatever the compiler's flags, a dtype without a row is an error here.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wswitch"
/// Reads one column of the table, as in `dtype_trait<&DTypeTraits::size>(dtype)`. A switch for each column compiles to
/// a lookup, and also works in GPU code.
template <auto Column>
constexpr auto dtype_trait(DType dtype) {
  switch (dtype) {
#define TESSERA_CASE(id, Element, name, stored, size, category, is_signed, digits, exponent, compute)                  \
  case DType::id: {                                                                                                    \
    constexpr auto value =                                                                                             \
        DTypeTraits{name, stored, size, DTypeCategory::category, is_signed, digits, exponent, DType::compute}.*Column; \
    return value;                                                                                                      \
  }
    TESSERA_DTYPES(TESSERA_CASE)
#undef TESSERA_CASE
  }
  return DTypeTraits{}.*Column;
}
#pragma GCC diagnostic pop

#define TESSERA_ITEM(id, ...) DType::id,
inline constexpr DType all_dtypes[] = {TESSERA_DTYPES(TESSERA_ITEM)};
#undef TESSERA_ITEM

}  // namespace detail

/// Returns the size of one element in bytes.
constexpr size_t element_size(DType dtype) { return detail::dtype_trait<&detail::DTypeTraits::size>(dtype); }

constexpr bool is_floating_point(DType dtype) {
  return detail::dtype_trait<&detail::DTypeTraits::category>(dtype) == detail::DTypeCategory::floating;
}

/// Returns the smallest type that holds both, as PyTorch's `promote_types` does.
DType promote_types(DType a, DType b);

std::string to_string(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);

namespace detail {

constexpr DType compute_type(DType dtype) { return dtype_trait<&DTypeTraits::compute>(dtype); }

/// Whether the dtype is floating and only for storage, so that arithmetic widens it and rounds the result.
constexpr bool is_low_precision(DType dtype) { return is_floating_point(dtype) && compute_type(dtype) != dtype; }

/// Whether the dtype is f16 or bf16, the two for which GPU libraries have tensor-core kernels.
constexpr bool is_16_bit(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }

/// Whether an integer or bool dtype can represent `value`.
constexpr bool holds_integer(DType dtype, int64_t value) {
  if (value < 0 && !dtype_trait<&DTypeTraits::is_signed>(dtype)) return false;
  const int digits = dtype_trait<&DTypeTraits::digits>(dtype);
  return digits >= 63 || (value < 0 ? ~value : value) >> digits == 0;
}

/// Throws Error. This ends a choice among the dtypes that `user`, a kernel or a library, supports.
[[noreturn]] void fail_unsupported(std::string_view user, DType dtype);

template <class T>
inline constexpr bool is_signed_integer = std::is_integral_v<T> && std::is_signed_v<T>;

/// Signed integers match by size, because `long` and `long long` are different types.
template <class T>
constexpr DType dtype_of() {
#define TESSERA_MATCH(id, Element, ...)                                                                         \
  if constexpr (std::is_same_v<T, Element> ||                                                                   \
                (is_signed_integer<T> && is_signed_integer<Element> && sizeof(T) == element_size(DType::id))) { \
    return DType::id;                                                                                           \
  } else
  TESSERA_DTYPES(TESSERA_MATCH) {
    static_assert(sizeof(T) == 0, "tensor elements are double, float, int64_t, int32_t, uint8_t or bool");
  }
#undef TESSERA_MATCH
}

}  // namespace detail
}  // namespace tessera
