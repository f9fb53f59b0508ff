#pragma once

#include <string>

#include "core/cpu/conv/conv.h"

// The kernels that oneDNN provides. Each `try_` function returns false, having done nothing, if oneDNN is absent or
// switched off, or has no optimised kernel for the case.
namespace tessera::detail::cpu::onednn {

/// Smaller work does not repay generating a kernel for its shape.
inline constexpr int64_t least_multiply_adds = int64_t{1} << 16;

/// The processor's instructions for bf16 products. They multiply exactly and sum in f32, but take subnormals for zero.
enum class Bf16Instructions : uint8_t { none, avx512, amx };

/// `none` also where oneDNN is absent or switched off, or would only emulate them.
Bf16Instructions bf16_instructions();

/// Call this before anything else.
void limit_to_avx2();

std::string describe();

/// In f32, or in bf16 with a weight gradient of either type.
bool try_run(ConvPass pass, const Convolution& conv);

/// Whether `try_bf16` may take the product. A fused kernel leaves these to its composed form, to get the same bits.
bool suits_bf16(const op::Matmul& args);

// These run on the bf16 instructions, and return false for other dtypes.
bool try_bf16(const op::Matmul& args);
bool try_bf16(const op::Attention& args);
bool try_bf16(const op::AttentionGrad& args);

}  // namespace tessera::detail::cpu::onednn
