#pragma once

#include "core/cpu/gemm/gemm.h"
#include "core/ops/ops.h"

namespace tessera::detail::cpu {

/// Whether `parallel_gemm` is what runs this product. Fused kernels leave the others to their composed forms, which
/// keeps the bits of eager mode.
bool takes_epilogue(const op::Matmul& args);

/// Calls the epilogue, if there is one, on each patch of the product. `args.out` is then of the compute type, or
/// undefined if only the epilogue needs the sums.
void packed_matmul(const op::Matmul& args, const Epilogue* epilogue);

}  // namespace tessera::detail::cpu
