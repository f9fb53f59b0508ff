// The CPU's kernels in place of cuBLASLt and cuDNN. They accept nearly everything, and so say nothing about what the
// real libraries accept.

#include "core/cuda/libraries.h"

#include "core/array_ops.h"
#include "core/cuda/flash_graph.h"
#include "core/cuda/gemm.h"
#include "core/fail.h"
#include "tests/simulated_gpu/cpu_kernel.h"

namespace tessera::detail::cuda {
namespace {

using test::simulated::launch_on_cpu;
using Arrays = std::vector<Array>;

constexpr const char* stand_in = "simulated by the CPU's kernels";

/// In f32 or f64, and rounded once at the end.
void multiply(const GemmCall& call) {
  const DType wide = compute_type(call.a.dtype());
  const Array result = Array::empty(call.out.shape(), wide, Device::cpu());
  if (call.accumulate) copy_into(result, call.out);
  launch(op::Matmul{call.accumulate}, {call.a, call.b, {}}, {result});
  const auto has = [&](cublasLtEpilogue_t part) { return (call.epilogue & part) == part; };
  if (call.epilogue == CUBLASLT_EPILOGUE_BGRADB) {
    copy_into(call.vector, reshape(reduce({}, call.a, 0b100U, wide), call.vector.shape()));
  } else if (call.epilogue == CUBLASLT_EPILOGUE_DGELU) {
    map_into(result, Fn::gelu_tanh_grad, {result, reshape(call.auxiliary, result.shape())});
  } else {
    if (has(CUBLASLT_EPILOGUE_BIAS)) map_into(result, Fn::add, {result, call.vector});
    if (call.auxiliary.defined()) copy_into(reshape(call.auxiliary, result.shape()), result);
    if (has(CUBLASLT_EPILOGUE_GELU)) map_into(result, Fn::gelu_tanh, {result});
    // The maximum of x and 0 on a GPU, which is 0 for NaN.
    if (has(CUBLASLT_EPILOGUE_RELU)) map_into(result, Fn::where, {map(Fn::lt, {0, result}), result, 0});
  }
  copy_into(call.out, result);
}

void convolve(ConvResult result, const op::ConvGeometry& geometry, const Array& x, const Array& filter,
              const Array& y) {
  if (result == ConvResult::y) return launch(op::Conv2d{geometry}, {x, contiguous(filter), {}}, {y});
  if (result == ConvResult::x) return launch(op::Conv2dInputGrad{geometry}, {y, contiguous(filter)}, {x});
  const Array rows = Array::empty(filter.shape(), filter.dtype(), Device::cpu());
  launch(op::Conv2dWeightGrad{geometry}, {y, x}, {rows, {}});
  copy_into(filter, rows);
}

class CpuFlashGraph final : public FlashGraph {
 public:
  explicit CpuFlashGraph(const op::AttentionRule& rule) : rule_(rule) {}

  void run(const Launch& work, const Arrays& arrays) override {
    launch_on_cpu(work, arrays, [rule = rule_](const Arrays& at) {
      const Array logsumexp = at[flash_logsumexp].select(3, 0);
      if (at.size() <= flash_dout) {
        launch(op::Attention{rule}, {at[flash_q], at[flash_k], at[flash_v], {}, {}}, {at[flash_out], logsumexp});
      } else {
        launch(op::AttentionGrad{rule},
               {at[flash_dout], at[flash_q], at[flash_k], at[flash_v], {}, at[flash_out], logsumexp, {}},
               {at[flash_dq], at[flash_dk], at[flash_dv]});
      }
    });
  }

 private:
  op::AttentionRule rule_;
};

}  // namespace

std::string describe_cublas() { return stand_in; }
std::string describe_cudnn() { return stand_in; }
std::string describe_cudnn_frontend() { return stand_in; }

bool has_cudnn() { return true; }

bool try_gemm(const Launch& work, const GemmCall& call) {
  launch_on_cpu(work, {call.out, call.a, call.b, call.vector, call.auxiliary},
                [accumulate = call.accumulate, epilogue = call.epilogue](const Arrays& at) {
                  multiply({at[0], at[1], at[2], accumulate, epilogue, at[3], at[4]});
                });
  return true;
}

bool try_convolve(const Launch& work, ConvResult result, const op::ConvGeometry& geometry, const Array& x,
                  const Array& filter, const Array& y) {
  launch_on_cpu(work, {x, filter, y},
                [result, geometry](const Arrays& at) { convolve(result, geometry, at[0], at[1], at[2]); });
  return true;
}

// Tessera has kernels of its own for these.
bool run_on_cudnn(const op::Pool2d& /*attributes*/, const Launch& /*work*/) { return false; }
bool run_on_cudnn(const op::Pool2dGrad& /*attributes*/, const Launch& /*work*/) { return false; }
bool run_on_cudnn(const op::BatchNorm& /*attributes*/, const Launch& /*work*/) { return false; }
bool run_on_cudnn(const op::BatchNormGrad& /*attributes*/, const Launch& /*work*/) { return false; }

std::unique_ptr<FlashGraph> build_flash_graph(const Launch& /*work*/, const op::AttentionRule& rule,
                                              const Arrays& /*arrays*/, bool /*deterministic*/) {
  return std::make_unique<CpuFlashGraph>(rule);
}

}  // namespace tessera::detail::cuda
