#pragma once

#include <cstdint>
#include <type_traits>

#include "dtype.h"

namespace tessera {

/// A C++ number passed to an operation. Like a Python number in PyTorch, it affects the result's type only by its
/// kind: bool, integer or floating point.
class Scalar {
 public:
  constexpr Scalar() = default;

  template <class T>
    requires std::is_arithmetic_v<T>
  constexpr Scalar(T value) : real_(static_cast<double>(value)) {
    if constexpr (std::is_floating_point_v<T>) {
      dtype_ = DType::f64;
    } else {
      dtype_ = std::is_same_v<T, bool> ? DType::boolean : DType::i64;
      integer_ = static_cast<int64_t>(value);
    }
  }

  /// Returns f64, i64 or boolean.
  constexpr DType dtype() const { return dtype_; }

  template <class T>
  constexpr T to() const {
    return dtype_ == DType::f64 ? static_cast<T>(real_) : static_cast<T>(integer_);
  }

 private:
  double real_ = 0;
  int64_t integer_ = 0;
  DType dtype_ = DType::i64;
};

}  // namespace tessera
