#include "core/cuda/cublas/gemm.h"

#include <memory>
#include <vector>

#include "core/cuda/cublas/gemm_layout.h"
#include "core/cuda/runtime/algorithms.h"
#include "core/cuda/runtime/libraries.h"
#include "core/cuda/runtime/per_thread.h"
#include "core/cuda/runtime/runtime.h"
#include "core/cuda/runtime/steps.h"
#include "core/cuda/runtime/tuning.h"
#include "core/dispatch/tuner.h"
#include "core/errors/fail.h"

namespace tessera::detail::cuda {
namespace {

/// What NVIDIA recommends for Hopper and later. A call takes only as much as its kernel needs.
constexpr uint64_t workspace_limit = uint64_t{32} << 20;
/// How many algorithms the heuristic is asked for, to time or to fall back on.
constexpr int suggestions = 8;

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
  if (dtype == DType::f16) return CUDA_R_16F;
  if (dtype == DType::bf16) return CUDA_R_16BF;
  fail_unsupported("cuBLASLt", dtype);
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

/// A call in BLAS's column-major terms: `left` is its b, and `right` its a.
struct Gemm {
  explicit Gemm(const GemmCall& given)
      : call(given),
        input_type(given.a.dtype()),
        output_type(given.out.dtype()),
        batch(given.out.size(0)),
        left(as_blas_matrix(given.b)),
        right(as_blas_matrix(given.a)),
        out(as_blas_matrix(given.out)) {}

  const GemmCall& call;
  DType input_type;
  DType output_type;
  int64_t batch;
  BlasMatrix left;
  BlasMatrix right;
  BlasMatrix out;

  PlanKey key() const {
    PlanKey key;
    key.add(input_type, output_type, batch, call.epilogue, should_tune());
    // Adding to the output reads it too, which can change the fastest algorithm.
    key.add(call.accumulate);
    for (const Array* extra : {&call.vector, &call.auxiliary})
      key.add(extra->defined() ? alignment_of(*extra, 256) : 0);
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
  std::vector<cublasLtMatmulHeuristicResult_t> choices;
  Algorithms algorithms{"cuBLASLt", 0};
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

/// The heuristic reads these pointers' alignment.
void bind_epilogue(cublasLtMatmulDescOpaque_t& product, const GemmCall& call) {
  if (call.vector.defined()) set(product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, call.vector.data());
  if (call.auxiliary.defined()) set(product, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, call.auxiliary.data());
}

void describe_product(cublasLtMatmulDescOpaque_t& product, const Gemm& gemm) {
  // TF32 has a compute type of its own, so this one keeps every bit of f32 inputs.
  const cublasComputeType_t compute = gemm.input_type == DType::f64 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
  check_blas(cublasLtMatmulDescInit(&product, compute, blas_type(compute_type(gemm.input_type))));
  set(product, CUBLASLT_MATMUL_DESC_TRANSA, gemm.left.transpose ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(product, CUBLASLT_MATMUL_DESC_TRANSB, gemm.right.transpose ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(product, CUBLASLT_MATMUL_DESC_EPILOGUE, gemm.call.epilogue);
  if (gemm.call.auxiliary.defined()) set(product, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, int64_t{gemm.out.leading});
  bind_epilogue(product, gemm.call);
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

/// Some combinations of type and epilogue are refused as invalid, not as unsupported.
bool is_refusal(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE ||
         status == CUBLAS_STATUS_ARCH_MISMATCH;
}

Refusal execute(const Launch& work, cublasLtHandle_t handle, GemmPlan& plan, size_t algorithm, const GemmCall& call) {
  const cublasLtMatmulHeuristicResult_t& choice = plan.choices[algorithm];
  bind_epilogue(plan.product, call);
  const Array scratch = workspace(work, choice.workspaceSize);
  const auto multiply = [&](auto alpha) {
    const decltype(alpha) beta = call.accumulate ? 1 : 0;
    return cublasLtMatmul(handle, &plan.product, &alpha, call.b.data(), &plan.left, call.a.data(), &plan.right, &beta,
                          call.out.data(), &plan.out, call.out.data(), &plan.out, &choice.algo, scratch.data(),
                          choice.workspaceSize, stream_of(work));
  };
  const cublasStatus_t status = call.a.dtype() == DType::f64 ? multiply(1.0) : multiply(1.0F);
  if (is_refusal(status)) return cublasLtGetStatusName(status);
  check_blas(status);
  return {};
}

/// Unless it is tuning, keeps the heuristic's order, so that a problem gets the same kernel in every run.
std::unique_ptr<GemmPlan> build_plan(const Launch& work, cublasLtHandle_t handle, const Gemm& gemm) {
  auto plan = std::make_unique<GemmPlan>();
  describe_product(plan->product, gemm);
  describe_matrix(plan->left, gemm.left, gemm.input_type, gemm.batch);
  describe_matrix(plan->right, gemm.right, gemm.input_type, gemm.batch);
  describe_matrix(plan->out, gemm.out, gemm.output_type, gemm.batch);
  cublasLtMatmulPreferenceOpaque_t limits{};
  describe_limits(limits, gemm);

  auto& choices = plan->choices;
  choices.resize(suggestions);
  int found = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle, &plan->product, &plan->left, &plan->right, &plan->out, &plan->out, &limits,
                                     static_cast<int>(choices.size()), choices.data(), &found);
  if (is_refusal(status)) return nullptr;
  check_blas(status);
  choices.resize(found);
  std::erase_if(choices, [](const auto& choice) { return choice.state != CUBLAS_STATUS_SUCCESS; });
  if (choices.empty()) return nullptr;
  plan->algorithms = {"cuBLASLt", choices.size()};
  if (!should_tune()) return plan;

  // The trials leave `out` alone, as it may be being added to. Whatever else they write is written again afterwards.
  GemmCall trial = gemm.call;
  const auto run = [&](size_t candidate) {
    if (trial.out.storage() == gemm.call.out.storage()) trial.out = Array::empty_like(trial.out);
    return !execute(work, handle, *plan, candidate, trial);
  };
  plan->algorithms.prefer(fastest_kernel(work, "cuBLASLt " + describe_cublas(), gemm.key(), choices.size(), run));
  return plan;
}

}  // namespace

bool try_gemm(const Launch& work, const GemmCall& call) {
  const Gemm gemm(call);
  auto& blas = per_thread<Blas>(call.out.device().index());
  GemmPlan* plan = blas.plans.find_or_build(gemm.key(), [&] { return build_plan(work, blas.handle, gemm); });
  return plan != nullptr && plan->algorithms.run(work, [&](size_t algorithm) {
    return execute(work, blas.handle, *plan, algorithm, call);
  });
}

std::string describe_cublas() {
  const size_t version = cublasLtGetVersion();
  return text("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace tessera::detail::cuda
