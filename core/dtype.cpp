#include "core/dtype.h"

#include <algorithm>
#include <array>
#include <ostream>

namespace tessera {

DType promote_types(DType a, DType b) {
  if (a != b && detail::is_16_bit(a) && detail::is_16_bit(b)) return DType::f32;
  return std::min(a, b);  // Enumerators run from the widest type to the narrowest.
}

std::string to_string(DType dtype) {
  static constexpr std::array names = {"f64", "f32", "f16", "bf16", "i64", "i32", "u8", "bool"};
  return names.at(static_cast<size_t>(dtype));
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << to_string(dtype); }

}  // namespace tessera
