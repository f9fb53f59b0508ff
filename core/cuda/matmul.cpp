#include <cublasLt.h>

#include <algorithm>
#include <memory>

#include "core/cuda/gemm_layout.h"
#include "core/cuda/kernels.h"
#include "core/cuda/libraries.h"
#include "core/cuda/per_thread.h"
#include "core/cuda/plan_cache.h"
#include "core/cuda/runtime.h"
#include "core/cuda/steps.h"
#include "core/fail.h"
#include "core/geometry.h"

namespace tessera::detail::cuda {
namespace {

/// What NVIDIA recommends for Hopper and later. A call takes only as much as its kernel needs.
constexpr uint64_t workspace_limit = uint64_t{32} << 20;
/// Kernels spread a batch over a grid dimension that ends at 65,535.
constexpr int64_t batch_limit = 32768;

void check_blas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  if (status == CUBLAS_STATUS_ALLOC_FAILED) {
    fail<OutOfMemoryError>("matmul: the GPU has no memory left for cuBLASLt itself; free some and call empty_cache");
  }
  fail("matmul: cuBLASLt reports {} ({})", cublasLtGetStatusString(status), cublasLtGetStatusName(status));
}

cudaDataType_t blas_type(DType dtype) {
  if (dtype == DType::f64) return CUDA_R_64F;
  if (dtype == DType::f32) return CUDA_R_32F;
  return dtype == DType::f16 ? CUDA_R_16F : CUDA_R_16BF;
}

// cuBLASLt's descriptors are plain structs that need no destructor. It checks the size of each attribute's value.
template <class T>
void set(cublasLtMatmulDescOpaque_t& target, cublasLtMatmulDescAttributes_t attribute, const T& value) {
  check_blas(cublasLtMatmulDescSetAttribute(&target, attribute, static_cast<const void*>(&value), sizeof(T)));
}

template <class T>
void set(cublasLtMatrixLayoutOpaque_t& target, cublasLtMatrixLayoutAttribute_t attribute, const T& value) {
  check_blas(cublasLtMatrixLayoutSetAttribute(&target, attribute, &value, sizeof(T)));
}

template <class T>
void set(cublasLtMatmulPreferenceOpaque_t& target, cublasLtMatmulPreferenceAttributes_t attribute, const T& value) {
  check_blas(cublasLtMatmulPreferenceSetAttribute(&target, attribute, &value, sizeof(T)));
}

/// out = left right + bias, in BLAS's column-major terms: `left` is the operation's b, and `right` its a.
struct Gemm {
  DType input_type;
  DType output_type;
  int64_t batch;
  BlasMatrix left;
  BlasMatrix right;
  BlasMatrix out;
  const void* bias;
  int64_t bias_alignment;

  PlanKey key() const {
    PlanKey key;
    key.add(input_type, output_type, batch, bias_alignment);
    for (const BlasMatrix* matrix : {&left, &right, &out}) {
      key.add(matrix->rows, matrix->columns, matrix->leading, matrix->batch_stride, matrix->transpose,
              matrix->alignment);
    }
    return key;
  }
};

struct GemmPlan {
  cublasLtMatmulDescOpaque_t product;
  cublasLtMatrixLayoutOpaque_t left;
  cublasLtMatrixLayoutOpaque_t right;
  cublasLtMatrixLayoutOpaque_t out;
  cublasLtMatmulHeuristicResult_t choice;
};

struct Blas {
  Blas() { check_blas(cublasLtCreate(&handle)); }

  cublasLtHandle_t handle = nullptr;
  PlanCache<GemmPlan> plans;
};

void describe_matrix(cublasLtMatrixLayoutOpaque_t& layout, const BlasMatrix& matrix, DType dtype, int64_t batch) {
  check_blas(cublasLtMatrixLayoutInit(&layout, blas_type(dtype), matrix.rows, matrix.columns, matrix.leading));
  if (batch == 1) return;
  set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
  set(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
}

void describe_product(cublasLtMatmulDescOpaque_t& product, const Gemm& gemm) {
  // TF32 has a compute type of its own, so this one keeps every bit of f32 inputs.
  const cublasComputeType_t compute = gemm.input_type == DType::f64 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
  check_blas(cublasLtMatmulDescInit(&product, compute, blas_type(compute_type(gemm.input_type))));
  set(product, CUBLASLT_MATMUL_DESC_TRANSA, gemm.left.transpose ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(product, CUBLASLT_MATMUL_DESC_TRANSB, gemm.right.transpose ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (gemm.bias == nullptr) return;
  set(product, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  set(product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias);  // The heuristic reads its alignment.
}

void describe_limits(cublasLtMatmulPreferenceOpaque_t& limits, const Gemm& gemm) {
  check_blas(cublasLtMatmulPreferenceInit(&limits));
  set(limits, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_limit);
  set(limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, static_cast<uint32_t>(gemm.left.alignment));
  set(limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, static_cast<uint32_t>(gemm.right.alignment));
  set(limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, static_cast<uint32_t>(gemm.out.alignment));
  set(limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, static_cast<uint32_t>(gemm.out.alignment));
  // The other ways to split a sum keep its parts in the output's type.
  if (is_16_bit(gemm.output_type)) {
    set(limits, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  }
}

/// Takes the heuristic's first choice and times nothing, so a problem gets the same kernel in every run.
std::unique_ptr<GemmPlan> build_plan(cublasLtHandle_t handle, const Gemm& gemm) {
  auto plan = std::make_unique<GemmPlan>();
  describe_product(plan->product, gemm);
  describe_matrix(plan->left, gemm.left, gemm.input_type, gemm.batch);
  describe_matrix(plan->right, gemm.right, gemm.input_type, gemm.batch);
  describe_matrix(plan->out, gemm.out, gemm.output_type, gemm.batch);
  cublasLtMatmulPreferenceOpaque_t limits{};
  describe_limits(limits, gemm);

  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle, &plan->product, &plan->left, &plan->right, &plan->out, &plan->out, &limits, 1, &plan->choice, &found);
  // Some combinations of type and epilogue are refused as invalid, not as unsupported.
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE) return nullptr;
  check_blas(status);
  if (found == 0 || plan->choice.state != CUBLAS_STATUS_SUCCESS) return nullptr;
  return plan;
}

/// Returns false, having done nothing, where cuBLASLt has no kernel.
bool try_gemm(const Launch& work, const Array& out, const Array& a, const Array& b, const Array& bias,
              bool accumulate) {
  const Gemm gemm{.input_type = a.dtype(),
                  .output_type = out.dtype(),
                  .batch = out.size(0),
                  .left = as_blas_matrix(b),
                  .right = as_blas_matrix(a),
                  .out = as_blas_matrix(out),
                  .bias = bias.data(),
                  .bias_alignment = bias.defined() ? alignment_of(bias, 256) : 0};
  auto& blas = per_thread<Blas>(out.device().index());
  GemmPlan* plan = blas.plans.find_or_build(gemm.key(), [&] { return build_plan(blas.handle, gemm); });
  if (plan == nullptr) return false;

  if (bias.defined()) set(plan->product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias);
  const Array scratch = workspace(work, plan->choice.workspaceSize);
  const auto multiply = [&](auto alpha) {
    const decltype(alpha) beta = accumulate ? 1 : 0;
    check_blas(cublasLtMatmul(blas.handle, &plan->product, &alpha, b.data(), &plan->left, a.data(), &plan->right, &beta,
                              out.data(), &plan->out, out.data(), &plan->out, &plan->choice.algo, scratch.data(),
                              plan->choice.workspaceSize, stream_of(work)));
  };
  if (a.dtype() == DType::f64) {
    multiply(1.0);
  } else {
    multiply(1.0F);
  }
  return true;
}

/// The last resort for 16-bit operands. Their products are exact in f32, so only the time differs.
bool try_gemm_widened(const Launch& work, const Array& out, const Array& a, const Array& b, bool accumulate) {
  const auto widened = [&](const Array& source) {
    Array wide = Array::empty(source.shape(), DType::f32, source.device());
    copy_step(work, wide, source);
    return wide;
  };
  const Array wide_out = widened(out);
  if (!try_gemm(work, wide_out, widened(a), widened(b), {}, accumulate)) return false;
  copy_step(work, out, wide_out);
  return true;
}

void multiply(const Launch& work, const Array& out, const Array& a, const Array& b, const Array& bias,
              bool accumulate) {
  if (bias.defined()) {
    const bool fits_epilogue = out.size(0) == 1 && alignment_of(bias) == vector_bytes;
    if (fits_epilogue && try_gemm(work, out, a, b, bias, accumulate)) return;
    // Before the product and not after, so that the result is rounded once.
    (accumulate ? add_step : copy_step)(work, out, bias);
    accumulate = true;
  }
  if (try_gemm(work, out, a, b, {}, accumulate)) return;
  if (is_16_bit(a.dtype()) && try_gemm_widened(work, out, a, b, accumulate)) return;
  fail("matmul: cuBLASLt has no kernel for {} {} (strides {}) times {} (strides {}); split it into smaller products",
       a.dtype(), a.shape(), a.strides(), b.shape(), b.strides());
}

}  // namespace

void run(const op::Matmul& attributes, const Launch& work) {
  // The strides of the output's dimensions of size 1 are arbitrary, and BLAS checks them.
  const Array& given = work.outputs[0];
  const Array out = given.as_strided(given.shape(), contiguous_strides(given.shape()), given.offset());
  for (int64_t first = 0; first < out.size(0); first += batch_limit) {
    const auto part = [&](const Array& array) {
      return array.narrow(0, first, std::min(batch_limit, out.size(0) - first));
    };
    multiply(work, part(out), part(work.inputs[0]), part(work.inputs[1]), work.inputs[2], attributes.accumulate);
  }
}

std::string describe_cublas() {
  const size_t version = cublasLtGetVersion();
  return text("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace tessera::detail::cuda
