#include <algorithm>

#include "core/cuda/gemm.h"
#include "core/cuda/kernels.h"
#include "core/cuda/plan_cache.h"
#include "core/cuda/steps.h"
#include "core/fail.h"
#include "core/geometry.h"

namespace tessera::detail::cuda {
namespace {

/// Kernels spread a batch over a grid dimension that ends at 65,535.
constexpr int64_t batch_limit = 32768;

/// The strides of dimensions of size 1 are arbitrary, and BLAS checks them.
Array output_of(const Launch& work) {
  const Array& given = work.outputs[0];
  return given.as_strided(given.shape(), contiguous_strides(given.shape()), given.offset());
}

bool is_aligned(const Array& optional) { return !optional.defined() || alignment_of(optional) == vector_bytes; }

/// cuBLASLt has no such epilogues for f64, and wants the auxiliary rows to be multiples of 8.
bool try_epilogue(const Launch& work, cublasLtEpilogue_t epilogue, const Array& vector, const Array& auxiliary,
                  bool accumulate = false) {
  const Array out = output_of(work);
  return out.dtype() != DType::f64 && is_aligned(vector) && is_aligned(auxiliary) &&
         (!auxiliary.defined() || out.size(2) % 8 == 0) &&
         try_gemm(work, {out, work.inputs[0], work.inputs[1], accumulate, epilogue, vector, auxiliary});
}

/// The last resort for 16-bit operands. Their products are exact in f32, so only the time differs.
bool try_gemm_widened(const Launch& work, const Array& out, const Array& a, const Array& b, bool accumulate) {
  const auto widened = [&](const Array& source) {
    Array wide = Array::empty(source.shape(), DType::f32, source.device());
    copy_step(work, wide, source);
    return wide;
  };
  const Array wide_out = widened(out);
  if (!try_gemm(work, {wide_out, widened(a), widened(b), accumulate})) return false;
  copy_step(work, out, wide_out);
  return true;
}

void multiply(const Launch& work, const Array& out, const Array& a, const Array& b, const Array& bias,
              bool accumulate) {
  if (bias.defined()) {
    const bool fits_epilogue = out.size(0) == 1 && is_aligned(bias);
    if (fits_epilogue && try_gemm(work, {out, a, b, accumulate, CUBLASLT_EPILOGUE_BIAS, bias})) return;
    // Before the product and not after, so that the result is rounded once.
    (accumulate ? add_step : copy_step)(work, out, bias);
    accumulate = true;
  }
  if (try_gemm(work, {out, a, b, accumulate})) return;
  if (is_16_bit(a.dtype()) && try_gemm_widened(work, out, a, b, accumulate)) return;
  fail("matmul: cuBLASLt has no kernel for {} {} (strides {}) times {} (strides {}); split it into smaller products",
       a.dtype(), a.shape(), a.strides(), b.shape(), b.strides());
}

}  // namespace

void run(const op::Matmul& attributes, const Launch& work) {
  const Array out = output_of(work);
  for (int64_t first = 0; first < out.size(0); first += batch_limit) {
    const auto part = [&](const Array& array) {
      return array.narrow(0, first, std::min(batch_limit, out.size(0) - first));
    };
    multiply(work, part(out), part(work.inputs[0]), part(work.inputs[1]), work.inputs[2], attributes.accumulate);
  }
}

bool try_run(const op::MatmulActivation& attributes, const Launch& work) {
  const Array& bias = work.inputs[2];
  const Array& before = work.outputs[1];
  cublasLtEpilogue_t epilogue = bias.defined() ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
  if (attributes.activation == Fn::gelu_tanh && before.defined()) {
    epilogue = bias.defined() ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
  } else if (attributes.activation == Fn::gelu_tanh) {
    epilogue = bias.defined() ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
  }
  return try_epilogue(work, epilogue, bias, before);
}

bool try_run(const op::MatmulGeluGrad& /*attributes*/, const Launch& work) {
  return try_epilogue(work, CUBLASLT_EPILOGUE_DGELU, {}, work.inputs[2]);
}

// The operation's a is BLAS's B.
bool try_run(const op::MatmulAndSums& attributes, const Launch& work) {
  return try_epilogue(work, CUBLASLT_EPILOGUE_BGRADB, work.outputs[1], {}, attributes.accumulate);
}

}  // namespace tessera::detail::cuda
