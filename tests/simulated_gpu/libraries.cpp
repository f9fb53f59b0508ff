// The CPU's kernels in place of cuBLASLt and cuDNN. They accept nearly everything, and so say nothing about what the
// real libraries accept.

#include "core/cuda/runtime/libraries.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/cuda/cublas/gemm.h"
#include "core/cuda/cudnn/flash_graph.h"
#include "core/dispatch/tuner.h"
#include "core/errors/fail.h"
#include "core/ops/ops.h"
#include "tests/simulated_gpu/cpu_kernel.h"
#include "tests/simulated_gpu/simulator.h"

namespace tessera::detail::cuda {
namespace {

using test::simulated::fatal;
using test::simulated::launch_on_cpu;
using Arrays = std::vector<Array>;

constexpr const char* stand_in = "simulated by the CPU's kernels";

/// In f32 or f64, and rounded once at the end.
void multiply(const GemmCall& call) {
  const DType wide = compute_type(call.a.dtype());
  const Array result = Array::empty(call.out.shape(), wide, Device::cpu());
  if (call.accumulate) copy_into(result, call.out);
  launch(op::Matmul{.accumulate = call.accumulate, .a = call.a, .b = call.b, .out = result});
  const auto has = [&](cublasLtEpilogue_t part) { return (call.epilogue & part) == part; };
  if (call.epilogue == CUBLASLT_EPILOGUE_BGRADB) {
    copy_into(call.vector, reshape(reduce({}, call.a, 0b100U, wide), call.vector.shape()));
  } else if (has(CUBLASLT_EPILOGUE_DGELU)) {
    map_into(result, Fn::gelu_tanh_grad, {result, reshape(call.auxiliary, result.shape())});
    if (has(CUBLASLT_EPILOGUE_DGELU_BGRAD)) {
      copy_into(call.vector, reshape(reduce({}, result, 0b010U, wide), call.vector.shape()));
    }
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
  if (result == ConvResult::y)
    return launch(op::Conv2d{.geometry = geometry, .x = x, .weight = contiguous(filter), .y = y});
  if (result == ConvResult::x)
    return launch(op::Conv2dInputGrad{.geometry = geometry, .dy = y, .weight = contiguous(filter), .dx = x});
  const Array rows = Array::empty(filter.shape(), filter.dtype(), Device::cpu());
  launch(op::Conv2dWeightGrad{.geometry = geometry, .dy = y, .x = x, .dweight = rows});
  copy_into(filter, rows);
}

/// Read at each use, so that a test can change it.
int64_t variable(const char* name, int64_t otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::stoll(value) : otherwise;
}

bool lacks_kernels() { return variable("TESSERA_SIMULATED_MISSING_KERNELS", 0) != 0; }

/// cuDNN promises nothing for a query that sees no key.
void poison_masked_queries(const Array& mask, bool causal, const Array& out, const Array& logsumexp) {
  const Array added = contiguous(mask, DType::f32);
  const int64_t keys = mask.size(3);
  const Array sees = Array::empty(logsumexp.shape(), DType::boolean, Device::cpu());
  for (int64_t row = 0; row < sees.numel(); ++row) {
    const float* first = added.data<float>() + (row * keys);
    const int64_t visible = causal ? std::min(keys, (row % mask.size(2)) + 1) : keys;
    sees.data<bool>()[row] = std::any_of(first, first + visible, [](float value) { return value != -HUGE_VALF; });
  }
  for (const Array& result : {out, logsumexp}) map_into(result, Fn::where, {sees, result, std::nan("")});
}

/// cuDNN takes the weights to be exp(score - logsumexp), where the CPU's kernel renormalises them. A row's gradients
/// grow with the sum of its weights, as they do with its dout.
Array scaled_by_weight_sums(const op::AttentionRule& rule, const Arrays& at, const Array& mask) {
  const Array q = contiguous(at[flash_q], DType::f32);
  const Array k = contiguous(at[flash_k], DType::f32);
  const Array added = contiguous(mask, DType::f32);
  const int64_t queries = q.size(2);
  const int64_t keys = k.size(2);
  const int64_t width = q.size(3);
  const Array sums = Array::empty(at[flash_logsumexp].shape(), DType::f32, Device::cpu());
  for (int64_t row = 0; row < sums.numel(); ++row) {
    const float* query = q.data<float>() + (row * width);
    const float* head = k.data<float>() + (row / queries / (q.size(1) / k.size(1)) * keys * width);
    float sum = 0;
    for (int64_t key = 0; key < (rule.causal ? std::min(keys, (row % queries) + 1) : keys); ++key) {
      const float product = std::inner_product(query, query + width, head + (key * width), 0.0F);
      const float score = (product * static_cast<float>(rule.scale)) + added.data<float>()[(row * keys) + key];
      sum += std::exp(score - at[flash_logsumexp].data<float>()[row]);
    }
    sums.data<float>()[row] = sum;
  }
  Array dout = Array::empty_like(at[flash_dout]);
  map_into(dout, Fn::mul, {at[flash_dout], sums});
  return dout;
}

void attend(const op::AttentionRule& rule, const Arrays& at) {
  const Array& q = at[flash_q];
  const Array logsumexp = at[flash_logsumexp].select(3, 0);
  const Array mask =
      at[flash_mask].defined() ? at[flash_mask].expand(with_size(q.shape(), 3, at[flash_k].size(2))) : Array();
  for (const auto& [lengths, of] : {std::pair{flash_query_lengths, flash_q}, {flash_key_lengths, flash_k}}) {
    for (int64_t sample = 0; at[lengths].defined() && sample < q.size(0); ++sample) {
      if (at[lengths].data<int32_t>()[sample] != at[of].size(2)) fatal("attention was given a wrong length");
    }
  }
  const op::AttentionInputs in{.q = q, .k = at[flash_k], .v = at[flash_v], .mask = mask, .kept = at[flash_kept]};
  if (at[flash_dout].defined()) {
    const Array dout = mask.defined() ? scaled_by_weight_sums(rule, at, mask) : at[flash_dout];
    launch(op::AttentionGrad{.rule = rule,
                             .dout = dout,
                             .in = in,
                             .out = at[flash_out],
                             .logsumexp = logsumexp,
                             .dq = at[flash_dq],
                             .dk = at[flash_dk],
                             .dv = at[flash_dv]});
    return;
  }
  launch(op::Attention{.rule = rule, .in = in, .out = at[flash_out], .logsumexp = logsumexp});
  if (mask.defined()) poison_masked_queries(mask, rule.causal, at[flash_out], at[flash_logsumexp]);
}

class CpuFlashGraph final : public FlashGraph {
 public:
  size_t engines() const override { return 2; }
  Refusal compile(size_t /*engine*/) override { return {}; }

  Refusal run(size_t engine, const Launch& work, const FlashProblem& problem) override {
    if (std::cmp_less(engine, variable("TESSERA_SIMULATED_REFUSED_ENGINES", 0))) return "a simulated refusal";
    const auto& arrays = problem.arrays;
    if (problem.is_backward() && cudnn_version() < 91501 && arrays[flash_k].size(2) % 128 != 0 &&
        !arrays[flash_key_lengths].defined()) {
      fatal("before cuDNN 9.15.1, a replay of this backward pass would read freed host memory");
    }
    launch_on_cpu(work, {arrays.begin(), arrays.end()}, [rule = problem.rule](const Arrays& at) { attend(rule, at); });
    return {};
  }
};

bool pool_or_normalise(const Launch& work) {
  if (!should_tune()) fatal(text("cuDNN would compile a kernel for {}, though tuning is off", work.op.name()));
  Op queued = work.op;
  Arrays arrays;
  queued.edit_operands([&](Array& array, Access /*access*/) { arrays.push_back(std::exchange(array, {})); });
  launch_on_cpu(work, arrays, [queued](const Arrays& at) {
    Op op = queued;
    auto next = at.begin();
    op.edit_operands([&](Array& array, Access /*access*/) { array = *next++; });
    launch(op);
  });
  return true;
}

}  // namespace

std::string describe_cublas() { return stand_in; }
std::string describe_cudnn() { return stand_in; }
std::string describe_cudnn_frontend() { return stand_in; }

bool has_cudnn() { return true; }
int64_t cudnn_version() { return variable("TESSERA_SIMULATED_CUDNN_VERSION", 91900); }

bool try_gemm(const Launch& work, const GemmCall& call) {
  if (call.vector.defined() && call.vector.dtype() != call.out.dtype()) {
    fatal("cuBLASLt would take the bias, or its gradient, to have the output's type");
  }
  if (call.epilogue != CUBLASLT_EPILOGUE_DEFAULT && lacks_kernels()) return false;
  enum : uint8_t { out, a, b, vector, auxiliary };
  launch_on_cpu(work, {call.out, call.a, call.b, call.vector, call.auxiliary},
                [accumulate = call.accumulate, epilogue = call.epilogue](const Arrays& at) {
                  multiply({.out = at[out],
                            .a = at[a],
                            .b = at[b],
                            .accumulate = accumulate,
                            .epilogue = epilogue,
                            .vector = at[vector],
                            .auxiliary = at[auxiliary]});
                });
  return true;
}

bool try_convolve(const Launch& work, ConvResult result, const op::ConvGeometry& geometry, const Array& x,
                  const Array& filter, const Array& y) {
  if (lacks_kernels()) return false;
  enum : uint8_t { x_at, filter_at, y_at };
  launch_on_cpu(work, {x, filter, y}, [result, geometry](const Arrays& at) {
    convolve(result, geometry, at[x_at], at[filter_at], at[y_at]);
  });
  return true;
}

bool run_on_cudnn(const op::Pool2d& /*attributes*/, const Launch& work) { return pool_or_normalise(work); }
bool run_on_cudnn(const op::Pool2dGrad& /*attributes*/, const Launch& work) { return pool_or_normalise(work); }
bool run_on_cudnn(const op::BatchNorm& /*attributes*/, const Launch& work) { return pool_or_normalise(work); }
bool run_on_cudnn(const op::BatchNormGrad& /*attributes*/, const Launch& work) { return pool_or_normalise(work); }

std::unique_ptr<FlashGraph> build_flash_graph(const Launch& /*work*/, const FlashProblem& problem,
                                              std::string& why_not) {
  // As on an A100.
  if (problem.is_backward() && problem.arrays[flash_q].size(3) > 128) {
    why_not = "the simulated cuDNN has no backward pass for head sizes above 128";
    return nullptr;
  }
  return std::make_unique<CpuFlashGraph>();
}

}  // namespace tessera::detail::cuda
