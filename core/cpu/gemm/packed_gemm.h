#pragma once

#include "core/cpu/gemm/gemm.h"

namespace tessera::detail::cpu {

/// Whether this is one of the long sums that a linear layer's backward has. With AVX2, oneDNN reads their operands in
/// place, across strides that defeat the cache, and takes up to twice as long as `packed_gemm`.
bool suits_packing(const Product<float>& product);

/// In floats, for the product or any part of it.
int64_t packed_gemm_scratch(const Product<float>& product);
/// Runs on the calling thread, on copies of blocks that are laid out in the order of their use (Goto and van de Geijn,
/// 2008). There is no bias.
void packed_gemm(const Product<float>& product, float* scratch);

}  // namespace tessera::detail::cpu
