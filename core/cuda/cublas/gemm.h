#pragma once

#include <cublasLt.h>

#include "core/dispatch/launch.h"

namespace tessera::detail::cuda {

/// out (+)= a b, and then an epilogue. The matrices are as in op::Matmul, and `out` has row-major strides.
struct GemmCall {
  Array out;
  Array a;
  Array b;
  bool accumulate = false;
  cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  Array vector{};     ///< The bias, or its gradient.
  Array auxiliary{};  ///< GELU's input, laid out like `out`.
};

/// Returns false, having done nothing, where cuBLASLt has no kernel.
bool try_gemm(const Launch& work, const GemmCall& call);

}  // namespace tessera::detail::cuda
