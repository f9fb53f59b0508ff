#pragma once

#include "core/cpu/gemm/gemm.h"

namespace tessera::detail::cpu {

/// The least work that repays waking a thread.
inline constexpr int64_t multiply_adds_per_thread = int64_t{1} << 17;

/// Up to this many elements, `b` stays in the L2 cache without being packed.
inline constexpr int64_t small_operand = int64_t{1} << 15;

/// Extends the sum of a product over `count` equally spaced pairs of operands.
struct Segments {
  int64_t count = 1;
  int64_t a_step = 0;
  int64_t b_step = 0;
};

/// As `gemm`, for operands that are already in cache: it reads them where they lie, so it has no packing to repay.
/// `a` has any strides, and the rows of `b` are contiguous.
template <class T>
void small_gemm(const Product<T>& product, const Segments& segments = {});

/// As `small_gemm`, for operands whose elements are the steps of `PairedTerms`. It exists only where that does.
void small_paired_gemm(const Product<float>& product);

}  // namespace tessera::detail::cpu
