#include "core/dtype.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <ostream>

#include "core/errors/fail.h"
#include "core/portable/element.h"

namespace tessera {
namespace {

using detail::all_dtypes;
using detail::dtype_trait;
using detail::DTypeTraits;

/// Whether every value of `narrow` is a value of `wide`, for two dtypes of one category.
constexpr bool holds_all_of(DType wide, DType narrow) {
  return dtype_trait<&DTypeTraits::digits>(wide) >= dtype_trait<&DTypeTraits::digits>(narrow) &&
         dtype_trait<&DTypeTraits::exponent_bits>(wide) >= dtype_trait<&DTypeTraits::exponent_bits>(narrow) &&
         (dtype_trait<&DTypeTraits::is_signed>(wide) || !dtype_trait<&DTypeTraits::is_signed>(narrow));
}

/// PyTorch's rule: the later category wins, and within a category the smallest dtype that holds both does.
constexpr std::optional<DType> promotion(DType a, DType b) {
  constexpr auto category_of = dtype_trait<&DTypeTraits::category>;
  if (category_of(a) != category_of(b)) return category_of(a) > category_of(b) ? a : b;
  if (holds_all_of(a, b)) return a;
  if (holds_all_of(b, a)) return b;
  std::optional<DType> smallest;
  for (const DType dtype : all_dtypes) {
    if (category_of(dtype) != category_of(a) || !holds_all_of(dtype, a) || !holds_all_of(dtype, b)) continue;
    if (!smallest || element_size(dtype) < element_size(*smallest)) smallest = dtype;
  }
  return smallest;
}

constexpr bool promotes_with_all(DType a) {
  return std::ranges::all_of(all_dtypes, [a](DType b) { return promotion(a, b).has_value(); });
}

/// Whether the row of `dtype` says of `Element` what the compiler knows of it.
template <class Element>
constexpr bool describes(DType dtype) {
  using Limits = std::numeric_limits<Element>;
  if (sizeof(Element) != element_size(dtype) || std::is_integral_v<Element> == is_floating_point(dtype)) return false;
  return !Limits::is_specialized || (Limits::digits == dtype_trait<&DTypeTraits::digits>(dtype) &&
                                     Limits::is_signed == dtype_trait<&DTypeTraits::is_signed>(dtype));
}

/// Kernels exist for these three compute types, so code that runs in a compute type need consider no others.
constexpr bool has_kernels(DType dtype) {
  const DType compute = detail::compute_type(dtype);
  return is_floating_point(dtype) ? compute == DType::f32 || compute == DType::f64 : compute == DType::i64;
}

}  // namespace

namespace detail {

#define TESSERA_CHECK(id, Element, ...)                                                                             \
  static_assert(describes<Element>(DType::id), "the row of " #id " does not fit its element type");                 \
  static_assert(has_kernels(DType::id), #id " must compute in f32 or f64 if it is floating, and otherwise in i64"); \
  static_assert(promotes_with_all(DType::id), "no dtype holds both " #id " and another of its category");
TESSERA_DTYPES(TESSERA_CHECK)
#undef TESSERA_CHECK

void fail_unsupported(std::string_view user, DType dtype) {
  fail("{} does not support the dtype {}; convert the tensor to another dtype", user, dtype);
}

}  // namespace detail

DType promote_types(DType a, DType b) { return a == b ? a : promotion(a, b).value_or(a); }

std::string to_string(DType dtype) { return std::string(dtype_trait<&DTypeTraits::name>(dtype)); }

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << to_string(dtype); }

}  // namespace tessera
