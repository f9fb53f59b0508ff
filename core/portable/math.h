#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "core/portable/host_device.h"

// The functions that elementwise expressions may call.
namespace tessera::detail::math {

using std::acos;
using std::acosh;
using std::asin;
using std::asinh;
using std::atan;
using std::atan2;
using std::atanh;
using std::ceil;
using std::copysign;
using std::cos;
using std::cosh;
using std::erf;
using std::erfc;
using std::exp2;
using std::expm1;
using std::floor;
using std::hypot;
using std::log;
using std::log10;
using std::log1p;
using std::log2;
using std::rint;
using std::sin;
using std::sinh;
using std::sqrt;
using std::tan;
using std::tanh;
using std::trunc;

template <class T>
TESSERA_HOST_DEVICE T exp(T x) {
  return std::exp(x);
}

#ifndef __CUDACC__
/// Within 1.5 ulp. It has no branch or call, so a CPU loop around it stays in vector registers, and is twice as fast as
/// with the C library's vector function.
TESSERA_HOST_DEVICE float exp(float x) {
  // The result is already 0 or infinity at these bounds. NaN passes through.
  x = -104.0F > x ? -104.0F : x;
  x = 89.0F < x ? 89.0F : x;
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer, which it leaves in the low bits.
  constexpr float rounder = 0x1.8p23F;
  const float shifted = x * std::numbers::log2e_v<float> + rounder;
  const float n = shifted - rounder;
  // The first part of ln 2 has 15 bits, so its product with n is exact.
  constexpr float ln2_high = 22713.0F / 32768;
  constexpr auto ln2_low = static_cast<float>(std::numbers::ln2 - ln2_high);
  const float r = x - n * ln2_high - n * ln2_low;
  const float tail = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
  const float series = 1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * tail)));
  // 2^n is applied as two factors, each of which is a normal number.
  const uint32_t exponents = __builtin_bit_cast(uint32_t, shifted) - __builtin_bit_cast(uint32_t, rounder) + 2 * 127;
  const uint32_t half = exponents / 2;
  return series * __builtin_bit_cast(float, half << 23U) * __builtin_bit_cast(float, (exponents - half) << 23U);
}
#endif

#ifdef __CUDACC__
using std::lgamma;
#else
// std::lgamma writes the sign to a global variable, which threads would race for.
inline double lgamma(double x) {
  int sign = 0;
  return ::lgamma_r(x, &sign);
}

inline float lgamma(float x) { return static_cast<float>(lgamma(static_cast<double>(x))); }
#endif

/// The derivative of lgamma.
template <class T>
TESSERA_HOST_DEVICE T digamma(T x) {
  if (x == 0) return -1 / x;
  T sum = 0;
  if (x < 0) {
    // The reflection formula. The logarithm gives NaN at the poles, which are the integers.
    const T pi = 4 * atan(T(1));
    const T fraction = x - rint(x);
    if (fraction == 0) return log(x);
    sum = -pi / tan(pi * fraction);
    x = 1 - x;
  }
  // The recurrence leads to where the asymptotic series is exact in double precision.
  while (x < 10) {
    sum -= 1 / x;
    x += 1;
  }
  const T z = 1 / (x * x);
  const T tail = T(1.0 / 240) - z * (T(1.0 / 132) - z * (T(691.0 / 32760) - z / 12));
  return sum + log(x) - T(0.5) / x - z * (T(1.0 / 12) - z * (T(1.0 / 120) - z * (T(1.0 / 252) - z * tail)));
}

/// The sum of (q + k)^-s over k from 0, for s > 1 and q > 0, by the Euler-Maclaurin formula. The derivatives of digamma
/// are multiples of it.
template <class T>
TESSERA_HOST_DEVICE T zeta(T s, T q) {
  if (!(s > 1 && q > 0)) return log(T(-1));
  T sum = 0;
  while (q < 16) {
    sum += std::pow(q, -s);
    q += 1;
  }
  // Each term is the one before times these factors and a ratio of Bernoulli numbers over factorials.
  const auto factors = [&](T k) { return (s + k) * (s + k + 1) / (q * q); };
  const T tail = 1 - factors(7) * T(5.0 / 198) * (1 - factors(9) * T(691.0 / 27300));
  const T series = 1 - factors(1) / 60 * (1 - factors(3) / 42 * (1 - factors(5) / 40 * tail));
  return sum + std::pow(q, 1 - s) * (1 / (s - 1) + (T(0.5) + s / (12 * q) * series) / q);
}

/// Winitzki's approximation, which is within 0.2%, and then three steps of Halley's method.
template <class T>
TESSERA_HOST_DEVICE T erfinv(T y) {
  const T size = y < 0 ? -y : y;
  if (!(size < 1)) return atanh(y);  // Infinite at -1 and 1, and NaN beyond.
  const T logarithm = log1p(-size * size);
  const T half = T(4.3307) + logarithm / 2;
  const T product = -logarithm / T(0.147);
  T x = sqrt(product / (sqrt(half * half + product) + half));
  for (int step = 0; step < 3; ++step) {
    // Near 1, only erfc has the digits that matter.
    const T error = size < T(0.5) ? erf(x) - size : (1 - size) - erfc(x);
    x -= error / (T(1.1283791670955126) * exp(-x * x) + x * error);
  }
  return copysign(x, y);
}

/// NaN in any operand gives NaN.
template <class T>
TESSERA_HOST_DEVICE T clamp(T x, T low, T high) {
  const T raised = x < low || low != low ? low : x;      // NOLINT(misc-redundant-expression)
  return raised > high || high != high ? high : raised;  // NOLINT(misc-redundant-expression)
}

template <class T>
TESSERA_HOST_DEVICE T sigmoid(T x) {
  return 1 / (1 + exp(-x));
}

template <class T>
TESSERA_HOST_DEVICE T silu_slope(T x) {
  const T gate = sigmoid(x);
  return gate * (1 + x * (1 - gate));
}

template <class T>
TESSERA_HOST_DEVICE T normal_cdf(T x) {
  return T(0.5) * (1 + erf(x * T(0.7071067811865476)));
}

/// (1 + tanh(u)) / 2 written as sigmoid(2u), which costs one exponential and does not cancel.
template <class T>
TESSERA_HOST_DEVICE T gelu_tanh_gate(T x) {
  return sigmoid(T(1.5957691216057308) * (x + T(0.044715) * x * x * x));
}

template <class T>
TESSERA_HOST_DEVICE T gelu_tanh_slope(T x) {
  const T gate = gelu_tanh_gate(x);
  return gate + x * gate * (1 - gate) * T(1.5957691216057308) * (1 + T(3 * 0.044715) * x * x);
}

template <class T>
TESSERA_HOST_DEVICE T pow(T base, T exponent) {
  return std::pow(base, exponent);
}

TESSERA_HOST_DEVICE int64_t pow(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1;
  auto factor = static_cast<uint64_t>(base);
  for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits >>= 1U, factor *= factor) {
    if ((bits & 1U) != 0) result *= factor;
  }
  return static_cast<int64_t>(result);
}

/// Takes the divisor's sign.
template <class T>
TESSERA_HOST_DEVICE T remainder(T a, T b) {
  const T rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
TESSERA_HOST_DEVICE T floor_divide(T a, T b) {
  if (b == 0) return a / b;
  const T rest = std::fmod(a, b);
  return rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
}

/// Takes the dividend's sign.
template <class T>
TESSERA_HOST_DEVICE T fmod(T a, T b) {
  return std::fmod(a, b);
}

template <class T>
TESSERA_HOST_DEVICE T trunc_divide(T a, T b) {
  return trunc(a / b);
}

// The hardware traps on a divisor of 0, and of -1 with the lowest dividend.
TESSERA_HOST_DEVICE int64_t remainder(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return 0;
  const int64_t rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

TESSERA_HOST_DEVICE int64_t floor_divide(int64_t a, int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return static_cast<int64_t>(0 - static_cast<uint64_t>(a));
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

TESSERA_HOST_DEVICE int64_t fmod(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }

TESSERA_HOST_DEVICE int64_t trunc_divide(int64_t a, int64_t b) {
  return b == 0 || b == -1 ? floor_divide(a, b) : a / b;
}

/// Bitwise operations are only launched on integers, but every row of the table is compiled for floating types too.
template <class T>
TESSERA_HOST_DEVICE int64_t bits(T x) {
  return static_cast<int64_t>(x);
}

// As in PyTorch, a negative count shifts all bits out.
TESSERA_HOST_DEVICE int64_t shift_left(int64_t a, int64_t count) {
  return count < 0 || count > 63 ? 0 : static_cast<int64_t>(static_cast<uint64_t>(a) << count);
}

TESSERA_HOST_DEVICE int64_t shift_right(int64_t a, int64_t count) {
  return a >> (count < 0 || count > 63 ? 63 : count);
}

}  // namespace tessera::detail::math
