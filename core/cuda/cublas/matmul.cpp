#include <algorithm>

#include "core/array/geometry.h"
#include "core/cuda/cublas/gemm.h"
#include "core/cuda/kernels.h"
#include "core/cuda/runtime/libraries.h"
#include "core/cuda/runtime/plan_cache.h"
#include "core/cuda/runtime/steps.h"
#include "core/cuda/runtime/tuning.h"
#include "core/dispatch/fallbacks.h"
#include "core/errors/fail.h"

namespace tessera::detail::cuda {
namespace {

/// Kernels spread a batch over a grid dimension that ends at 65,535.
constexpr int64_t batch_limit = 32768;

/// The strides of dimensions of size 1 are arbitrary, and BLAS checks them.
Array with_blas_strides(const Array& given) {
  return given.as_strided(given.shape(), contiguous_strides(given.shape()), given.offset());
}

bool is_aligned(const Array& optional) { return !optional.defined() || alignment_of(optional) == vector_bytes; }

/// Returns false, for a caller that must.
bool decline(const Launch& work, const char* reason) {
  note_fallback(work, reason);
  return false;
}

bool try_epilogue(const Launch& work, GemmCall call) {
  call.out = with_blas_strides(call.out);
  if (call.out.dtype() == DType::f64)
    return decline(work, "cuBLASLt has no such epilogue for f64; it runs as a separate pass");
  if (!is_aligned(call.vector) || !is_aligned(call.auxiliary)) {
    return decline(work, "the epilogue's arrays are not 16-byte aligned; it runs as a separate pass");
  }
  if (call.auxiliary.defined() && call.out.size(2) % 8 != 0) {
    return decline(work, "the epilogue needs rows whose length is a multiple of 8; it runs as a separate pass");
  }
  return try_gemm(work, call) || decline(work, "cuBLASLt has no kernel with this epilogue; it runs as a separate pass");
}

bool try_bias_epilogue(const Launch& work, const GemmCall& call) {
  if (call.out.size(0) > 1)
    return decline(work, "a batch of products has no bias epilogue; the bias is a separate pass");
  if (!is_aligned(call.vector)) return decline(work, "the bias is not 16-byte aligned; it is a separate pass");
  return try_gemm(work, call) ||
         decline(work, "cuBLASLt has no kernel with a bias epilogue; the bias is a separate pass");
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
  note_fallback(work, "cuBLASLt has no 16-bit kernel; the operands are widened to f32");
  return true;
}

void multiply(const Launch& work, const Array& out, const Array& a, const Array& b, const Array& bias,
              bool accumulate) {
  if (bias.defined()) {
    if (try_bias_epilogue(work, {out, a, b, accumulate, CUBLASLT_EPILOGUE_BIAS, bias})) return;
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

void run(const op::Matmul& args, const Launch& work) {
  const Array out = with_blas_strides(args.out);
  for (int64_t first = 0; first < out.size(0); first += batch_limit) {
    const auto part = [&](const Array& array) {
      return array.narrow(0, first, std::min(batch_limit, out.size(0) - first));
    };
    multiply(work, part(out), part(args.a), part(args.b), args.bias, args.accumulate);
  }
}

// cuBLASLt's ReLU is max(x, 0), which turns NaN into 0 and would hide a run that has diverged.
bool has_epilogue(Fn activation) { return activation == Fn::gelu_tanh; }

namespace {

bool try_with_epilogue(const op::MatmulActivation& args, const Launch& work) {
  if (!has_epilogue(args.activation)) return false;
  const bool has_bias = args.bias.defined();
  cublasLtEpilogue_t epilogue = has_bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
  if (args.before.defined()) epilogue = has_bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
  return try_epilogue(
      work,
      {.out = args.out, .a = args.a, .b = args.b, .epilogue = epilogue, .vector = args.bias, .auxiliary = args.before});
}

bool try_with_epilogue(const op::MatmulGeluGrad& args, const Launch& work) {
  const Array& sums = args.sums;
  const cublasLtEpilogue_t epilogue = sums.defined() ? CUBLASLT_EPILOGUE_DGELU_BGRAD : CUBLASLT_EPILOGUE_DGELU;
  GemmCall call{
      .out = args.out, .a = args.a, .b = args.b, .epilogue = epilogue, .vector = sums, .auxiliary = args.before};
  // Outside fp8 and integers, cuBLASLt writes a bias's gradient only in the product's type.
  if (!sums.defined() || sums.dtype() == args.out.dtype()) return try_epilogue(work, call);
  call.vector = Array::empty(sums.shape(), args.out.dtype(), sums.device());
  if (!try_epilogue(work, call)) return false;
  copy_step(work, sums, call.vector);
  return true;
}

// The operation's a is BLAS's B.
bool try_with_epilogue(const op::MatmulAndSums& args, const Launch& work) {
  const op::Matmul& product = args.product;
  return try_epilogue(work, {.out = product.out,
                             .a = product.a,
                             .b = product.b,
                             .accumulate = product.accumulate,
                             .epilogue = CUBLASLT_EPILOGUE_BGRADB,
                             .vector = args.sums});
}

/// An epilogue can narrow cuBLASLt's choice to slower kernels, so tuning may prefer the parts. One that is refused has
/// already noted why, so this runs the parts itself.
template <class Fused>
bool run_product(const Fused& args, const Launch& work) {
  const auto fused = [](const Launch& trial) { return try_with_epilogue(trial.op.get<Fused>(), trial); };
  const auto composed = [](const Launch& trial) {
    run_without_kernel(backend_for(trial.stream.device()), trial);
    return true;
  };
  return (!is_faster(composed, fused, work, settings_of(args)) && fused(work)) || composed(work);
}

const FusedKernel<op::MatmulActivation, run_product> fused_matmul_activation(kernels());
const FusedKernel<op::MatmulGeluGrad, run_product> fused_matmul_gelu_grad(kernels());
const FusedKernel<op::MatmulAndSums, run_product> fused_matmul_and_sums(kernels());

}  // namespace
}  // namespace tessera::detail::cuda
