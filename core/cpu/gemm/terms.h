#pragma once

#include "core/cpu/onednn/onednn.h"
#include "core/cpu/simd_wide.h"
#include "core/cpu/transpose.h"

// The two ways in which a product's kernel holds the terms of its sums. Each step of the kernel takes `per_step`
// consecutive terms from one lane. Counts of terms and strides are in elements.
namespace tessera::detail::cpu {

/// One term in a lane, in the type of the sums.
template <class T>
struct WideTerms {
  using Element = T;
  using Sum = Wide<T>;
  static constexpr int64_t per_step = 1;

  /// Consecutive steps of one sum. Lanes past the `terms` are zero.
  [[gnu::always_inline]] static Vector<Sum> load_along(const T* source, int64_t terms) {
    return load_wide(source, terms);
  }

  /// One step of `count` adjacent sums, which have at least `terms` more terms, `stride` apart.
  [[gnu::always_inline]] static Vector<Sum> load_across(const T* source, int64_t /*stride*/, int64_t /*terms*/,
                                                        int64_t count) {
    return load_wide(source, count);
  }

  /// A few whole steps of the sums that start at `rows`.
  [[gnu::always_inline]] static Columns<Sum> load_transposing(const T* source, const LaneRows<Sum>& rows) {
    return load_columns(source, rows);
  }

  [[gnu::always_inline]] static Vector<Sum> broadcast(Sum step) { return splat(step); }

  /// sum += a b. It is in assembly because g++ otherwise reloads the factors and moves the sums between registers,
  /// which costs up to a quarter of the speed.
  [[gnu::always_inline]] static void multiply_add(Vector<Sum>& sum, Vector<Sum> a, Vector<Sum> b) {
#ifdef __FMA__
    Vector<Sum> value = sum;
    if constexpr (std::is_same_v<Sum, float>) {  // NOLINT(bugprone-branch-clone): the check cannot see into assembly
      asm volatile("vfmadd231ps %2, %1, %0" : "+v"(value) : "v"(a), "v"(b));
    } else {
      asm volatile("vfmadd231pd %2, %1, %0" : "+v"(value) : "v"(a), "v"(b));
    }
    sum = value;
#else
    sum += a * b;
#endif
  }
};

#if defined(__AVX512BW__) && defined(__AVX512VL__)
#define TESSERA_HAS_PAIRED_TERMS

/// Two bf16 terms in the bits of a float, for AVX512-BF16. A missing second term is zero. Its instructions are in
/// assembly, so the module as a whole does not need that extension, and callers ask `multiplies_pairs` first.
struct PairedTerms {
  using Element = BFloat16;
  using Sum = float;
  static constexpr int64_t per_step = 2;

  [[gnu::always_inline]] static Vector<float> load_along(const BFloat16* source, int64_t terms) {
    return Vector<float>(_mm512_maskz_loadu_epi16(static_cast<__mmask32>((uint64_t{1} << terms) - 1), source));
  }

  [[gnu::always_inline]] static Vector<float> load_across(const BFloat16* source, int64_t stride, int64_t terms,
                                                          int64_t count) {
    const auto first =
        Vector<uint32_t>(_mm512_cvtepu16_epi32(__m256i(load_narrow(reinterpret_cast<const uint16_t*>(source), count))));
    return Vector<float>(terms > 1 ? first | Vector<uint32_t>(load_wide(source + stride, count)) : first);
  }

  [[gnu::always_inline]] static Columns<float> load_transposing(const BFloat16* source, const LaneRows<float>& rows) {
    return load_bit_columns<float>(source, rows);
  }

  /// The steps for 32 consecutive terms.
  [[gnu::always_inline]] static Vector<float> round_along(Vector<float> first, Vector<float> second) {
    Vector<float> steps;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(steps) : "v"(first), "v"(second));
    return steps;
  }

  /// The steps for two terms of each lane's sum.
  [[gnu::always_inline]] static Vector<float> round_across(Vector<float> first, Vector<float> second) {
    constexpr Vector<uint32_t> lane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return Vector<float>(
        _mm512_permutexvar_epi16(__m512i(lane | (lane + 16) << 16U), __m512i(round_along(first, second))));
  }

  /// Without arithmetic, since a pair may have the bits of a signalling NaN.
  [[gnu::always_inline]] static Vector<float> broadcast(float step) { return _mm512_set1_ps(step); }

  [[gnu::always_inline]] static void multiply_add(Vector<float>& sum, Vector<float> a, Vector<float> b) {
    Vector<float> value = sum;
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(value) : "v"(a), "v"(b));
    sum = value;
  }
};
#endif

/// Whether bf16 products use `PairedTerms`. AMX, where there is that, is far faster.
inline bool multiplies_pairs() {
#ifdef TESSERA_HAS_PAIRED_TERMS
  return onednn::bf16_instructions() == onednn::Bf16Instructions::avx512;
#else
  return false;
#endif
}

/// How many steps some terms take.
template <class Terms>
constexpr int64_t steps_for(int64_t terms) {
  return (terms + Terms::per_step - 1) / Terms::per_step;
}

}  // namespace tessera::detail::cpu
