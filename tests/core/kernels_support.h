#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include "core/array/array_ops.h"
#include "core/dispatch/context.h"
#include "core/dispatch/launch.h"
#include "core/errors/fail.h"
#include "core/ops/ops.h"
#include "tests/support/test.h"

// The kernel tests run sizes that cross blocking and threading thresholds, against plain loops in double.
namespace tessera::test {

using detail::Array;
/// The elements of an array in row-major order.
using Doubles = std::vector<double>;

inline constexpr double nan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double inf = std::numeric_limits<double>::infinity();

inline Doubles doubles_of(const Array& array) {
  Doubles values(array.numel());
  detail::read_into(values.data(), DType::f64, array);
  return values;
}

inline Array array_of(const Doubles& values, const Shape& shape, DType dtype) {
  Array array = Array::empty(shape, dtype, device());
  detail::copy_into(array, Array::borrow(values.data(), shape, DType::f64));
  return array;
}

/// Full of NaN where the dtype has it, so that an element that a kernel skips cannot pass.
inline Array blank(const Shape& shape, DType dtype) {
  return detail::full_array(shape, is_floating_point(dtype) ? nan : 77, dtype, device());
}

/// Holds the seeded inputs of a test case. Three CPU threads divide most sizes unevenly.
class KernelTest {
 protected:
  Doubles random_doubles(int64_t count, double low = -1, double high = 1) {
    Doubles values(count);
    for (double& value : values) value = low + (high - low) * static_cast<double>(engine_()) / 0x1p32;
    return values;
  }

  Array random(const Shape& shape, DType dtype, double low = -1, double high = 1) {
    return array_of(random_doubles(shape.numel(), low, high), shape, dtype);
  }

 private:
  std::mt19937 engine_{7};
  detail::ScopedValue<int> threads_{detail::context().threads, 3};
};

inline double tolerance_of(DType dtype) {
  if (dtype == DType::f64) return 1e-12;
  if (dtype == DType::f32) return 2e-5;
  if (dtype == DType::f16) return 2e-3;
  return dtype == DType::bf16 ? 1.6e-2 : 0;
}

/// Empty if every element is within `tolerance` of its expected value, relative to the largest finite one.
inline std::string mismatch(const Array& array, const Doubles& expected, double tolerance) {
  const Doubles actual = doubles_of(array);
  if (actual.size() != expected.size()) return detail::text("{} elements, not {}", actual.size(), expected.size());
  double scale = 0;
  for (const double value : expected) scale = std::isfinite(value) && std::abs(value) > scale ? std::abs(value) : scale;
  for (size_t i = 0; i < actual.size(); ++i) {
    const double a = actual[i];
    const double b = expected[i];
    if (a == b || std::abs(a - b) <= tolerance * scale || (std::isnan(a) && std::isnan(b))) continue;
    return detail::text("element {} of {} is {}, not {}", i, array.shape(), a, b);
  }
  return "";
}

}  // namespace tessera::test

#define REQUIRE_NEAR(array, expected, tolerance) \
  ::tessera::test::require_no_problem(::tessera::test::mismatch(array, expected, tolerance), CATCH_INTERNAL_LINEINFO)
