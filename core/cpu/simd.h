#pragma once

#ifdef __AVX__
#include <immintrin.h>
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "core/cpu/vector_math.h"
#include "core/portable/is_nan.h"
#include "core/portable/math.h"

// The widest vectors of the target, as compiler vector types: arithmetic, comparisons and `?:` work lane by lane.
namespace tessera::detail::cpu {

#if defined(__AVX512F__)
inline constexpr int vector_bytes = 64;
#elif defined(__AVX__)
inline constexpr int vector_bytes = 32;
#else
inline constexpr int vector_bytes = 16;
#endif

template <class T>
struct VectorOf {
  using Type [[gnu::vector_size(vector_bytes)]] = T;
};
template <class T>
using Vector = typename VectorOf<T>::Type;

template <class T>
inline constexpr int64_t lanes = vector_bytes / sizeof(T);

template <class T>
inline constexpr T infinity = std::numeric_limits<T>::infinity();

template <class T>
constexpr int64_t round_up_to_vectors(int64_t count) {
  return (count + lanes<T> - 1) / lanes<T> * lanes<T>;
}

template <class T>
Vector<T> splat(T value) {
  return value - Vector<T>{};
}

/// A condition that holds in the first `count` lanes.
template <class T>
auto first_lanes(int64_t count) {
  Vector<T> indices{};
  for (int lane = 0; lane < lanes<T>; ++lane) indices[lane] = static_cast<T>(lane);
  return indices < static_cast<T>(count);
}

/// Replaces the lanes past the first `count` with `rest`.
template <class T>
[[gnu::always_inline]] inline Vector<T> keep_lanes(Vector<T> value, int64_t count, T rest) {
  if (__builtin_constant_p(count) && count == lanes<T>) return value;
  return first_lanes<T>(count) ? value : splat(rest);
}

template <class T>
Vector<T> load(const T* source) {
  Vector<T> value;
  std::memcpy(&value, source, vector_bytes);
  return value;
}

template <class T>
void store(T* out, Vector<T> value) {
  std::memcpy(out, &value, vector_bytes);
}

/// Touches only the first `count` <= lanes elements. The other lanes are zero.
template <class T>
[[gnu::always_inline]] inline Vector<T> load(const T* source, int64_t count) {
  if (__builtin_constant_p(count) && count == lanes<T>) return load(source);
#if defined(__AVX512F__)
  const auto mask = static_cast<__mmask16>((1U << (count * sizeof(T) / 4)) - 1);
  return Vector<T>(_mm512_maskz_loadu_ps(mask, source));
#elif defined(__AVX__)
  return Vector<T>(_mm256_maskload_ps(reinterpret_cast<const float*>(source), __m256i(first_lanes<T>(count))));
#else
  Vector<T> value{};
  std::memcpy(&value, source, count * sizeof(T));
  return value;
#endif
}

/// Stores the first `count` elements of any vector type, as a half, a quarter and so on. On AMD's processors that is
/// several times as fast as AVX's masked store.
template <class T, class Lanes>
[[gnu::always_inline]] inline void store_in_pieces(T* out, Lanes value, int64_t count) {
  constexpr int64_t all = sizeof(Lanes) / sizeof(T);
  if (count == all) {
    std::memcpy(out, &value, sizeof(Lanes));
  } else if constexpr (all == 2) {
    const auto first = value[0];
    if (count == 1) std::memcpy(out, &first, sizeof(T));
  } else {
    [&]<int... Lane>(std::integer_sequence<int, Lane...> /*half*/) __attribute__((always_inline)) {
      const auto low = __builtin_shufflevector(value, value, Lane...);
      if (count <= all / 2) return store_in_pieces(out, low, count);
      std::memcpy(out, &low, sizeof(low));
      store_in_pieces(out + all / 2, __builtin_shufflevector(value, value, (Lane + all / 2)...), count - all / 2);
    }(std::make_integer_sequence<int, all / 2>{});
  }
}

template <class T>
[[gnu::always_inline]] inline void store(T* out, Vector<T> value, int64_t count) {
  if (__builtin_constant_p(count) && count == lanes<T>) return store(out, value);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(out, static_cast<__mmask16>((1U << (count * sizeof(T) / 4)) - 1), __m512(value));
#else
  store_in_pieces(out, value, count);
#endif
}

/// Calls `body(first, width)` for the vectors that cover `count` elements; only the last may be narrow.
template <class T, class Body>
[[gnu::always_inline]] inline void for_each_vector(int64_t count, const Body& body) {
  int64_t first = 0;
  for (; first + lanes<T> <= count; first += lanes<T>) body(first, std::integral_constant<int64_t, lanes<T>>{});
  if (first < count) body(first, count - first);
}

/// Combines the lanes pairwise.
template <class T, int Bytes = vector_bytes, class Lanes, class Combine>
T fold_lanes(Lanes value, const Combine& combine) {
  if constexpr (Bytes == 2 * sizeof(T)) {
    return combine(value[0], value[1]);
  } else {
    using Half [[gnu::vector_size(Bytes / 2)]] = T;
    Half low;
    Half high;
    std::memcpy(&low, &value, Bytes / 2);
    std::memcpy(&high, reinterpret_cast<const char*>(&value) + Bytes / 2, Bytes / 2);
    return fold_lanes<T, Bytes / 2>(combine(low, high), combine);
  }
}

/// Passes NaN on.
inline constexpr auto larger = [](auto a, auto b) { return is_nan(a) ? a : (a > b ? a : b); };

/// Gives 0 in place of a subnormal result, which is slow to compute and to use.
template <class T>
[[gnu::always_inline]] inline Vector<T> exp_lanes(Vector<T> x) {
  constexpr T lowest = sizeof(T) == 4 ? -87 : -708;
  T values[lanes<T>];
  store(values, x < lowest ? Vector<T>{} : x);
#pragma omp simd
  for (int lane = 0; lane < lanes<T>; ++lane) values[lane] = math::exp(values[lane]);
  return x < lowest ? Vector<T>{} : load(values);
}

}  // namespace tessera::detail::cpu
