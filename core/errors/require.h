#pragma once

#include <cmath>
#include <string_view>

#include "core/errors/fail.h"

// Range checks for settings. NaN fails them all.
namespace tessera::detail {

inline void require_probability(std::string_view op, std::string_view name, double value) {
  if (!(value >= 0 && value <= 1)) fail("{}: {} is {}; it must be from 0 to 1", op, name, value);
}

template <class T>
T require_positive(std::string_view op, std::string_view name, T value) {
  if (!(value > 0 && std::isfinite(static_cast<double>(value))))
    fail("{}: {} is {}; it must be positive", op, name, value);
  return value;
}

template <class T>
T require_non_negative(std::string_view op, std::string_view name, T value) {
  if (!(value >= 0 && std::isfinite(static_cast<double>(value))))
    fail("{}: {} is {}; it must be 0 or more", op, name, value);
  return value;
}

}  // namespace tessera::detail
