#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "core/portable/host_device.h"

// The functions that elementwise expressions may call.
namespace tessera::detail::math {

using std::ceil;
using std::cos;
using std::erf;
using std::expm1;
using std::floor;
using std::log;
using std::log1p;
using std::rint;
using std::sin;
using std::sqrt;
using std::tanh;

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

}  // namespace tessera::detail::math
