#pragma once

#include "core/cpu/simd.h"
#include "core/portable/element_types.h"

// Loads and stores for any floating element type S. Arithmetic is in Wide<S>, so 16-bit values are converted in
// registers, with the same results as `convert`. A count is from 0 to the number of lanes.
namespace tessera::detail::cpu {

template <class S>
inline constexpr bool is_narrow = sizeof(S) == 2;

/// As many 16-bit values as a vector has floats.
using NarrowLanes [[gnu::vector_size(vector_bytes / 2)]] = uint16_t;

template <class S>
[[gnu::always_inline]] inline Vector<float> widen_lanes(NarrowLanes bits) {
  if constexpr (std::is_same_v<S, BFloat16>) {
#if defined(__AVX512F__)
    return Vector<float>(Vector<uint32_t>(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(bits))) << 16U);
#elif defined(__AVX2__)
    return Vector<float>(Vector<uint32_t>(_mm256_cvtepu16_epi32(__m128i(bits))) << 16U);
#else
    return Vector<float>(__builtin_convertvector(bits, Vector<uint32_t>) << 16U);
#endif
  } else {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, __m256i(bits));
#elif defined(__F16C__)
    return _mm256_cvtph_ps(__m128i(bits));
#else
    Vector<float> values{};
    for (int lane = 0; lane < lanes<float>; ++lane) values[lane] = __builtin_bit_cast(Half, uint16_t{bits[lane]});
    return values;
#endif
  }
}

/// Rounds to f16, but only truncates to bf16.
template <class S>
[[gnu::always_inline]] inline NarrowLanes narrow_lanes(Vector<float> values) {
  if constexpr (std::is_same_v<S, BFloat16>) {
    const Vector<uint32_t> bits = Vector<uint32_t>(values) >> 16U;
#if defined(__AVX2__) && !defined(__AVX512F__)
    const auto words = __m256i(bits);
    return NarrowLanes(_mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
#else
    return __builtin_convertvector(bits, NarrowLanes);
#endif
  } else {
#if defined(__AVX512F__)
    return NarrowLanes(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__)
    return NarrowLanes(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
    NarrowLanes bits{};
    for (int lane = 0; lane < lanes<float>; ++lane) bits[lane] = Half(values[lane]).bits;
    return bits;
#endif
  }
}

/// What storing the values as S and loading them again would give.
template <class S>
[[gnu::always_inline]] inline Vector<Wide<S>> round_as(Vector<Wide<S>> values) {
  if constexpr (std::is_same_v<S, BFloat16>) {
    const auto bits = Vector<uint32_t>(values);
    const auto rounded = Vector<float>((bits + 0x7fffU + (bits >> 16U & 1U)) & 0xffff0000U);
    return is_nan(values) ? Vector<float>(Vector<uint32_t>{} + 0x7fc00000U) : rounded;
  } else if constexpr (is_narrow<S>) {
    return widen_lanes<S>(narrow_lanes<S>(values));
  } else {
    return values;
  }
}

[[gnu::always_inline]] inline NarrowLanes load_narrow(const uint16_t* source, int64_t count) {
  NarrowLanes bits{};
  if (count == lanes<float>) {
    std::memcpy(&bits, source, sizeof(bits));
    return bits;
  }
#if defined(__AVX512BW__) && defined(__AVX512VL__)
  return NarrowLanes(_mm256_maskz_loadu_epi16(static_cast<__mmask16>((1U << count) - 1), source));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  // The mask selects pairs, so an odd element is loaded apart.
  const __m128i pairs = _mm_cmpgt_epi32(_mm_set1_epi32(static_cast<int>(count / 2)), _mm_setr_epi32(0, 1, 2, 3));
  bits = NarrowLanes(_mm_maskload_epi32(reinterpret_cast<const int*>(source), pairs));
  if (count % 2 == 0) return bits;
  constexpr NarrowLanes indices{0, 1, 2, 3, 4, 5, 6, 7};
  return indices == static_cast<uint16_t>(count - 1) ? NarrowLanes{} + source[count - 1] : bits;
#else
  std::memcpy(&bits, source, count * sizeof(uint16_t));
  return bits;
#endif
}

/// Touches only the first `count` elements. The other lanes are zero.
template <class S>
[[gnu::always_inline]] inline Vector<Wide<S>> load_wide(const S* source, int64_t count = lanes<Wide<S>>) {
  if constexpr (is_narrow<S>) {
    return widen_lanes<S>(load_narrow(reinterpret_cast<const uint16_t*>(source), count));
  } else {
    return load(source, count);
  }
}

/// For values that S holds exactly.
template <class S>
[[gnu::always_inline]] inline void store_exact(S* out, Vector<Wide<S>> values, int64_t count = lanes<Wide<S>>) {
  if constexpr (is_narrow<S>) {
    store_in_pieces(reinterpret_cast<uint16_t*>(out), narrow_lanes<S>(values), count);
  } else {
    store(out, values, count);
  }
}

template <class S>
[[gnu::always_inline]] inline void store_rounded(S* out, Vector<Wide<S>> values, int64_t count = lanes<Wide<S>>) {
  store_exact(out, std::is_same_v<S, BFloat16> ? round_as<S>(values) : values, count);
}

/// The two types have the same wide type.
template <class To, class From>
void copy_row(To* out, const From* source, int64_t count) {
  for_each_vector<Wide<To>>(
      count, [=](int64_t i, auto width) { store_rounded(out + i, load_wide(source + i, width), width); });
}

/// The values themselves or, if they are 16-bit, their copy in `buffer`.
template <class S>
const Wide<S>* wide_source(const S* values, [[maybe_unused]] int64_t count, [[maybe_unused]] Wide<S>* buffer) {
  if constexpr (is_narrow<S>) {
    copy_row(buffer, values, count);
    return buffer;
  } else {
    return values;
  }
}

/// Where to compute the values of `out`: in place or, if they are 16-bit, in `buffer`.
template <class S>
Wide<S>* wide_target([[maybe_unused]] S* out, [[maybe_unused]] Wide<S>* buffer) {
  if constexpr (is_narrow<S>) {
    return buffer;
  } else {
    return out;
  }
}

inline constexpr int64_t cache_line_bytes = 64;

/// Asks for some elements to be brought into the L2 cache. They need not exist.
template <class S>
[[gnu::always_inline]] inline void prefetch_row(const S* row, int64_t count) {
  constexpr int64_t step = cache_line_bytes / sizeof(S);
  for (int64_t i = 0; i < count; i += step) __builtin_prefetch(row + i, 0, 2);
}

}  // namespace tessera::detail::cpu
