// This program links the CUDA backend, so that it can tell cuDNN's work from that of the fallback kernels.

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "core/cuda/cudnn/cudnn_call.h"
#include "core/cuda/runtime/libraries.h"
#include "core/errors/fail.h"
#include "core/ops/host.h"
#include "tests/core/against_cpu.h"
#include "tests/core/cudnn/gpus.h"
#include "tests/support/test.h"

namespace tessera::detail::cuda {
namespace {

using test::prepare_to_plan_without_gpu;
using test::random_array;

constexpr int64_t batch = 4;

struct ConvLayer {
  int64_t inputs, outputs, side, kernel;
  op::ConvGeometry geometry;
};

/// Of convnet, resnet9, vit and vit-small, and one with every option.
const std::vector<ConvLayer>& conv_layers() {
  static const std::vector<ConvLayer> layers = {
      {3, 6, 32, 5, {}},
      {6, 16, 14, 5, {}},
      {3, 64, 32, 3, {.padding = 1}},
      {128, 128, 16, 3, {.padding = 1}},
      {512, 512, 4, 3, {.padding = 1}},
      {3, 256, 32, 4, {.stride = 4}},
      {3, 384, 224, 16, {.stride = 16}},
      {16, 32, 13, 3, {.stride = {2, 1}, .padding = {1, 2}, .dilation = {1, 2}, .groups = 2}}};
  return layers;
}

Array images(int64_t channels, Size2 size, DType dtype) {
  return random_array({batch, size.height, size.width, channels}, dtype).permute({0, 3, 1, 2});
}

struct ConvArrays {
  ConvArrays(const ConvLayer& layer, DType dtype)
      : x(images(layer.inputs, layer.side, dtype)),
        weight(random_array({layer.outputs, layer.inputs / layer.geometry.groups, layer.kernel, layer.kernel}, dtype)) {
    const op::ConvGeometry& how = layer.geometry;
    const auto length = [&](int64_t Size2::* side) {
      return ((layer.side + (2 * how.padding.*side) - (how.dilation.*side * (layer.kernel - 1)) - 1) /
              how.stride.*side) +
             1;
    };
    y = images(layer.outputs, {length(&Size2::height), length(&Size2::width)}, dtype);
  }

  Array x, weight, y;
};

op::Pool2d pooling(const op::PoolGeometry& geometry, int64_t channels, int64_t from, int64_t to, DType dtype) {
  return op::Pool2d{.geometry = geometry, .x = images(channels, from, dtype), .y = images(channels, to, dtype)};
}

op::Pool2dGrad gradient_of(const op::Pool2d& pool) {
  return {.geometry = pool.geometry, .dy = pool.y, .x = pool.x, .y = pool.y, .dx = clone(pool.x)};
}

/// The poolings and BatchNorms of resnet9, and the averages.
std::vector<Op> pools_and_norms(DType dtype) {
  constexpr auto average = op::PoolGeometry::Kind::average;
  std::vector<Op> cases = {pooling({.kernel = 2, .stride = 2}, 128, 32, 16, dtype),
                           pooling({.kernel = 4, .stride = 4}, 512, 4, 1, dtype),
                           pooling({.kernel = 3, .stride = 2, .padding = 1}, 16, 9, 5, dtype)};
  for (const op::Pool2d& pool :
       {pooling({.kind = average, .adaptive = true}, 16, 8, 2, dtype),
        pooling({.kind = average, .kernel = 3, .padding = 1}, 16, 8, 8, dtype),
        pooling({.kind = average, .kernel = 3, .padding = 1, .count_include_pad = false}, 16, 8, 8, dtype)}) {
    cases.emplace_back(pool);
    // cuDNN has no acceptable engine for it in f32.
    if (is_16_bit(dtype)) cases.emplace_back(gradient_of(pool));
  }
  for (const auto& [channels, side] : {std::pair{64, 32}, std::pair{512, 4}}) {
    const auto vector = [size = channels] { return random_array({size}, DType::f32, 0.5, 1.5); };
    const auto image = [dtype, size = channels, length = side] { return images(size, length, dtype); };
    const Array mean = vector();
    const Array variance = vector();
    cases.emplace_back(op::BatchNorm{.x = image(),
                                     .weight = vector(),
                                     .bias = vector(),
                                     .y = image(),
                                     .mean = vector(),
                                     .rstd = vector(),
                                     .running_mean = mean,
                                     .running_var = variance});
    cases.emplace_back(op::BatchNorm{
        .x = image(), .weight = vector(), .bias = vector(), .y = image(), .mean = vector(), .rstd = vector()});
    cases.emplace_back(op::BatchNormGrad{.dy = image(),
                                         .x = image(),
                                         .weight = vector(),
                                         .mean = vector(),
                                         .rstd = vector(),
                                         .dx = image(),
                                         .dweight = vector(),
                                         .dbias = vector()});
  }
  return cases;
}

std::optional<CudnnCall> call_for(const Op& op) {
  if (const auto* pool = op.as<op::Pool2d>()) return pool_call(*pool);
  if (const auto* pool = op.as<op::Pool2dGrad>()) return pool_call(*pool);
  if (const auto* norm = op.as<op::BatchNorm>()) return batch_norm_call(*norm);
  return batch_norm_call(op.get<op::BatchNormGrad>());
}

std::string label(const Op& op) {
  return text("{} of {} {}", op.name(), test::leading_input(op).dtype(), test::leading_input(op).shape());
}

void require_on_cudnn(const Op& op) {
  INFO(label(op));
  test::require_as_on_cpu(op, [](const Op& copy) {
    bool ran = false;
    const auto run = [&](const op::Custom& /*custom*/, const Launch& work) {
#define TESSERA_TRY(Name) \
  if (const auto* args = copy.as<op::Name>()) ran = run_on_cudnn(*args, work);
      TESSERA_CUDNN_OPS(TESSERA_TRY)
#undef TESSERA_TRY
    };
    launch(op::Custom{.name = copy.name(), .function = run, .inputs = {test::leading_input(copy)}});
    REQUIRE(ran);
  });
}

TEST_CASE("cuDNN has engines for the bundled models' pooling and BatchNorm on an H100") {
  prepare_to_plan_without_gpu();
  const DType dtype = GENERATE(DType::f32, DType::bf16);
  for (const Op& op : pools_and_norms(dtype)) {
    INFO(label(op));
    const std::optional<CudnnCall> call = call_for(op);
    CHECK((call && call->is_vector_aligned() && !call->engines(test::h100.target(), /*deterministic=*/true).empty()));
  }
}

TEST_CASE("engines that must be compiled come last, and BatchNorm has no others") {
  prepare_to_plan_without_gpu();
  const auto engines = [](const CudnnCall& call) { return call.engines(test::h100.target(), false); };
  const ConvLayer& layer = conv_layers()[3];
  const auto [x, weight, y] = ConvArrays(layer, DType::bf16);
  const std::vector<Descriptor> convolution = engines(conv_call(ConvResult::y, layer.geometry, x, weight, y));
  CHECK(std::ranges::is_sorted(convolution, {}, is_compiled_at_run_time));
  CHECK(std::ranges::any_of(convolution, is_compiled_at_run_time));

  const std::optional<CudnnCall> norm = call_for(pools_and_norms(DType::bf16).back());
  CHECK((norm && std::ranges::all_of(engines(*norm), is_compiled_at_run_time)));
}

TEST_CASE("cuDNN has no engine for a geometry that does not fit the arrays") {
  prepare_to_plan_without_gpu();
  const auto [x, weight, y] = ConvArrays(conv_layers().back(), DType::bf16);
  op::ConvGeometry swapped = conv_layers().back().geometry;
  swapped.stride = {swapped.stride.width, swapped.stride.height};
  REQUIRE(conv_call(ConvResult::y, swapped, x, weight, y).engines(test::h100.target(), false).empty());
}

TEST_CASE("cases where cuDNN differs from the contract are left to other kernels") {
  const op::PoolGeometry halve{.kernel = 2, .stride = 2};
  REQUIRE(call_for(pooling(halve, 8, 5, 2, DType::f32)).has_value());
  REQUIRE_FALSE(call_for(pooling(halve, 8, 5, 3, DType::f32)).has_value());  // Ceil mode.
  REQUIRE_FALSE(call_for(pooling(halve, 8, 5, 2, DType::f64)).has_value());
  REQUIRE_FALSE(call_for(pooling({.adaptive = true}, 8, 5, 2, DType::f32)).has_value());
  REQUIRE_FALSE(call_for(gradient_of(pooling(halve, 8, 4, 2, DType::f32))).has_value());
}

TEST_CASE("engines with TF32, Winograd or FFT are never used, and those with atomics only when allowed") {
  REQUIRE(is_ruled_out(CUDNN_NUMERICAL_NOTE_TENSOR_CORE, DType::f32, false));
  REQUIRE(is_ruled_out(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS, DType::f32, false));
  REQUIRE(is_ruled_out(CUDNN_NUMERICAL_NOTE_WINOGRAD, DType::f32, false));
  REQUIRE(is_ruled_out(CUDNN_NUMERICAL_NOTE_FFT, DType::bf16, false));
  REQUIRE_FALSE(is_ruled_out(CUDNN_NUMERICAL_NOTE_TENSOR_CORE, DType::bf16, true));
  REQUIRE(is_ruled_out(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, DType::bf16, true));
  REQUIRE_FALSE(is_ruled_out(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, DType::bf16, false));
}

TEST_CASE("cuDNN runs the bundled models' convolutions, and equals the CPU", "[cuda]") {
  const DType dtype = GENERATE(DType::f32, DType::f16, DType::bf16);
  for (const ConvLayer& layer : conv_layers()) {
    const auto [x, weight, y] = ConvArrays(layer, dtype);
    require_on_cudnn(op::Conv2d{
        .geometry = layer.geometry, .x = x, .weight = weight, .bias = random_array({layer.outputs}, dtype), .y = y});
    require_on_cudnn(op::Conv2dInputGrad{.geometry = layer.geometry, .dy = y, .weight = weight, .dx = x});
    require_on_cudnn(op::Conv2dWeightGrad{.geometry = layer.geometry,
                                          .dy = y,
                                          .x = x,
                                          .dweight = cast(weight, DType::f32),
                                          .dbias = random_array({layer.outputs}, DType::f32)});
  }
}

TEST_CASE("cuDNN runs the bundled models' pooling and BatchNorm, and equals the CPU", "[cuda]") {
  const DType dtype = GENERATE(DType::f32, DType::f16, DType::bf16);
  for (const Op& op : pools_and_norms(dtype)) require_on_cudnn(op);
}

}  // namespace
}  // namespace tessera::detail::cuda
