#pragma once

#include <string>

#include "core/cpu/conv/conv.h"
#include "core/cpu/gemm/gemm.h"

// The f32 kernels that oneDNN provides. Each returns false, having done nothing, if oneDNN is absent or switched off,
// or has no optimised kernel for the case.
namespace tessera::detail::cpu::onednn {

/// Smaller work does not repay generating a kernel for its shape.
inline constexpr int64_t least_multiply_adds = int64_t{1} << 16;

std::string describe();

bool try_run(const Products<float>& products);
bool try_run(ConvPass pass, const Convolution& conv);

}  // namespace tessera::detail::cpu::onednn
