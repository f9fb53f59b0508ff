// Each fused kernel against the operations that it stands for, on the same device, and against the CPU.

#include "core/dispatch/kernel_table.h"
#include "core/graph/fusions/activation_grad_and_sums.h"
#include "core/graph/fusions/add_layer_norm.h"
#include "core/graph/fusions/batch_norm_tail.h"
#include "core/graph/fusions/copy_filters.h"
#include "core/graph/fusions/layer_norm_grad_add.h"
#include "core/graph/fusions/matmul_activation.h"
#include "core/graph/fusions/matmul_and_sums.h"
#include "core/graph/fusions/matmul_gelu_grad.h"
#include "core/graph/fusions/matmul_update.h"
#include "core/graph/fusions/relu_pool.h"
#include "core/settings.h"
#include "tests/core/against_cpu.h"
#include "tests/core/kernels_support.h"

namespace kernels_fused_test {

using namespace tessera;
using namespace tessera::detail;
using test::blank;

namespace {

class FusedTest : public test::KernelTest {
 protected:
  /// `make` gives the same operation twice, with outputs of its own.
  static void require_as_composed(const std::function<Op()>& make) {
    const Op fused = make();
    const Launch composed{
        .op = make(), .stream = Stream::current(test::device()), .errors = context().error_word(test::device())};
    Op on_cpu = fused;
    on_cpu.edit_operands([](Array& array, Access /*access*/) { array = to_device(array, Device::cpu()); });
    if (!test::device().is_cpu()) launch(on_cpu);
    launch(fused);
    run_without_kernel(backend_for(test::device()), composed);
    const Array input = test::leading_input(fused);
    const double tolerance = test::device().is_cpu() ? 0 : test::tolerance_of(input.dtype());
    const auto compare = [&](const Array& actual, const Array& expected, Access access) {
      if (!is_output(access) || !actual.defined()) return;
      INFO("the output " << actual.shape() << " of " << input.dtype() << " " << input.shape());
      REQUIRE_NEAR(actual, test::doubles_of(expected), tolerance);
    };
    REQUIRE(fused.zip_operands(composed.op, compare));
    REQUIRE(fused.zip_operands(on_cpu, compare));
  }

  static Array images(const Shape& shape, DType dtype) { return channels_last(blank(shape, dtype)); }
};

constexpr std::array floating{DType::f64, DType::f32, DType::f16, DType::bf16};

}  // namespace

TEST_CASE_METHOD(FusedTest, "Products with epilogues equal their parts", "[device][math]") {
  const DType dtype = GENERATE(from_range(floating));
  const auto [m, k, n] =
      GENERATE(table<int64_t, int64_t, int64_t>({{1, 1, 1}, {37, 5, 13}, {33, 72, 24}, {64, 128, 256}}));
  set_autotune(test::device().is_cuda() && m == 64);
  const Array a = random({1, m, k}, dtype);
  const Array b = random({1, n, k}, dtype).transpose(1, 2);
  const Array bias = GENERATE(false, true) ? random({n}, dtype) : Array();
  const Array before = random({1, m, n}, dtype, -3, 3);
  const Array poisoned = clone(a);
  fill(poisoned.narrow(1, 0, 1), test::nan);
  const auto out = [&] { return blank(before.shape(), dtype); };

  require_as_composed(
      [&] { return op::MatmulActivation{.activation = Fn::relu, .a = poisoned, .b = b, .bias = bias, .out = out()}; });
  require_as_composed(
      [&] { return op::MatmulActivation{.activation = Fn::gelu_tanh, .a = a, .b = b, .bias = bias, .out = out()}; });
  require_as_composed([&] {
    return op::MatmulActivation{
        .activation = Fn::gelu_tanh, .a = a, .b = b, .bias = bias, .out = out(), .before = out()};
  });
  require_as_composed([&] { return op::MatmulGeluGrad{.a = a, .b = b, .before = before, .out = out()}; });
  require_as_composed([&] {
    return op::MatmulGeluGrad{
        .a = a, .b = b, .before = before, .out = out(), .sums = blank({b.size(2)}, compute_type(dtype))};
  });
  require_as_composed([&] {
    const DType wide = compute_type(dtype);
    return op::MatmulAndSums{.product = {.accumulate = bias.defined(),
                                         .a = before.transpose(1, 2),
                                         .b = a,
                                         .out = full_array({1, b.size(2), a.size(2)}, 1, wide, a.device())},
                             .sums = blank({b.size(2)}, wide)};
  });
}

TEST_CASE_METHOD(FusedTest, "A weight's gradient with its update equals its parts") {
  enum class Gradient : uint8_t { dropped, stored, accumulated, skipped };
  const DType dtype = GENERATE(from_range(floating));
  const auto [m, k, n] = GENERATE(table<int64_t, int64_t, int64_t>({{1, 1, 1}, {41, 7, 1043}, {77, 300, 53}}));
  const int moments = GENERATE(0, 1, 2);
  const Gradient gradient = GENERATE(Gradient::dropped, Gradient::stored, Gradient::accumulated, Gradient::skipped);
  CAPTURE(dtype, m, moments, gradient);
  const DType wide = compute_type(dtype);
  const Array a = random({1, k, m}, dtype).transpose(1, 2);
  const Array b = random({1, k, n}, dtype);
  const Array start = random({m, n}, wide, 0.1, 1);
  const auto scalar = [&](double value, DType type) { return full_array({}, value, type, a.device()); };
  const auto start_if = [&](bool is_needed) { return is_needed ? clone(start) : Array(); };

  require_as_composed([&] {
    const op::ParameterUpdate parameter{.multiplier = scalar(0.5, DType::f64),
                                        .weight = clone(start),
                                        .copy = dtype == wide ? Array() : blank(start.shape(), dtype),
                                        .first_moment = start_if(moments > 0),
                                        .second_moment = start_if(moments > 1),
                                        .step = moments > 1 ? scalar(3, DType::i64) : Array()};
    return op::MatmulUpdate{.product = {.accumulate = gradient == Gradient::accumulated,
                                        .a = a,
                                        .b = b,
                                        .out = gradient == Gradient::dropped ? Array() : clone(start).unsqueeze(0)},
                            .sums = moments == 1 ? Array() : blank({a.size(1)}, wide),
                            .is_adam = moments > 1,
                            .sgd = {.momentum = 0.9 * moments,
                                    .weight_decay = 0.01,
                                    .nesterov = moments == 1 && gradient == Gradient::stored},
                            .adam = {.weight_decay = 0.01, .decoupled = gradient != Gradient::stored},
                            .update = {.lr = scalar(0.1, DType::f64),
                                       .skip = scalar(gradient == Gradient::skipped ? 1 : 0, DType::boolean),
                                       .parameters = {parameter}}};
  });
}

TEST_CASE_METHOD(FusedTest, "LayerNorm with a residual equals its parts, in place too", "[device]") {
  const DType dtype = GENERATE(from_range(floating));
  const DType wide = compute_type(dtype);
  const Shape shape = GENERATE(Shape{1, 3}, Shape{67, 37}, Shape{130, 384}, Shape{9, 768}, Shape{3, 2056});
  const bool in_place = GENERATE(false, true);
  const Array x = random(shape, dtype);
  const Array other = random(shape, dtype);
  const Array weight = in_place ? Array() : random({shape[1]}, wide);
  const Array mean = random({shape[0]}, wide);
  const Array rstd = random({shape[0]}, wide, 0.5, 2);
  const auto per = [&](int dim) { return blank({shape[dim]}, wide); };

  require_as_composed([&] {
    const Array residual = clone(other);
    return op::AddLayerNorm{.x = x,
                            .residual = residual,
                            .weight = weight,
                            .bias = weight,
                            .y = blank(shape, dtype),
                            .mean = per(0),
                            .rstd = per(0),
                            .sum = in_place ? residual : blank(shape, dtype)};
  });
  const Array dy = random(shape, dtype);
  require_as_composed([&] {
    const Array addend = clone(other);
    return op::LayerNormGradAdd{.dy = dy,
                                .x = x,
                                .weight = weight,
                                .mean = mean,
                                .rstd = rstd,
                                .addend = addend,
                                .dx = in_place ? addend : blank(shape, dtype),
                                .dweight = in_place ? Array() : per(1),
                                .dbias = per(1)};
  });
  require_as_composed([&] {
    return op::LayerNormGradAdd{.dy = dy,
                                .x = x,
                                .weight = weight,
                                .mean = mean,
                                .rstd = rstd,
                                .addend = in_place ? Array() : other,
                                .dx = blank(shape, dtype),
                                .dweight = in_place ? Array() : per(1),
                                .dbias = in_place ? Array() : per(1),
                                .sums = per(1)};
  });
}

TEST_CASE_METHOD(FusedTest, "An activation's gradient with its column sums equals its parts, in place too",
                 "[device]") {
  const DType dtype = GENERATE(from_range(floating));
  const Shape shape = GENERATE(Shape{1, 8}, Shape{37, 13}, Shape{1100, 136});
  const Array dy = random(shape, dtype);
  const Array x = random(shape, dtype, -3, 3);
  for (const Fn slope : {Fn::relu_grad, Fn::gelu_grad, Fn::gelu_tanh_grad, Fn::silu_grad}) {
    require_as_composed([&] {
      const Array own = clone(dy);
      return op::ActivationGradAndSums{.slope = slope,
                                       .dy = own,
                                       .x = x,
                                       .dx = slope == Fn::gelu_grad ? own : blank(shape, dtype),
                                       .sums = blank({shape[1]}, compute_type(dtype))};
    });
  }
}

TEST_CASE_METHOD(FusedTest, "One launch copies hundreds of filters to rows", "[device]") {
  std::vector<Array> filters{channels_last(random({33, 20, 3, 5}, DType::f32))};
  for (int64_t i = 0; i < 200; ++i) {
    filters.push_back(channels_last(random({1 + i % 4, 1 + i % 5, 1 + i % 3, 1 + i % 2}, floating.at(1 + i % 3))));
  }
  require_as_composed([&] {
    op::CopyFilters all;
    for (const Array& filter : filters)
      all.copies.push_back({.filter = filter, .rows = blank(filter.shape(), DType::f32)});
    return all;
  });
}

TEST_CASE_METHOD(FusedTest, "BatchNorm with an activation, pooling and a residual equals its parts", "[device]") {
  const DType dtype = GENERATE(from_range(floating));
  const DType wide = compute_type(dtype);
  const Shape shape = GENERATE(Shape{1, 3, 2, 2}, Shape{3, 13, 4, 6}, Shape{5, 24, 14, 22});
  const op::NormTail tail{GENERATE(Fn::relu, Fn::gelu, Fn::gelu_tanh, Fn::silu), GENERATE(false, true)};
  const Shape result = tail.pools ? Shape{shape[0], shape[1], shape[2] / 2, shape[3] / 2} : shape;
  // Few distinct values: windows have exact ties, and no near ones that rounding could decide either way.
  const Array x = channels_last(map(Fn::round, {random(shape, dtype, -3, 3)}));
  const bool is_affine = shape[1] != 13;
  const Array weight = is_affine ? random({shape[1]}, wide, 0.5, 1) : Array();
  const Array bias = is_affine ? random({shape[1]}, wide, 0.1, 0.2) : Array();
  const Array running = random({shape[1]}, wide, 0.5, 1);
  const auto per_channel = [&] { return blank({shape[1]}, wide); };

  const Array addend = GENERATE(false, true) ? channels_last(random(result, dtype)) : Array();

  op::BatchNormTail forward;
  require_as_composed([&] {
    const Array mean = clone(running);
    const Array variance = clone(running);
    return forward = {.tail = tail,
                      .norm = {.x = x,
                               .weight = weight,
                               .bias = bias,
                               .y = images(result, dtype),
                               .mean = per_channel(),
                               .rstd = per_channel(),
                               .running_mean = mean,
                               .running_var = variance},
                      .residual = addend};
  });
  const Array grad = channels_last(random(result, dtype));
  require_as_composed([&] {
    return op::BatchNormTailGrad{.tail = tail,
                                 .grad = {.dy = grad,
                                          .x = x,
                                          .weight = weight,
                                          .mean = forward.norm.mean,
                                          .rstd = forward.norm.rstd,
                                          .dx = images(shape, dtype),
                                          .dweight = per_channel(),
                                          .dbias = per_channel()},
                                 .bias = bias,
                                 .addend = addend};
  });
}

TEST_CASE_METHOD(FusedTest, "ReLU with pooling equals its parts, with ties and NaN") {
  const DType dtype = GENERATE(from_range(floating));
  const Shape shape = GENERATE(Shape{1, 1, 2, 2}, Shape{3, 6, 4, 6}, Shape{9, 19, 14, 22});
  const Shape pooled{shape[0], shape[1], shape[2] / 2, shape[3] / 2};
  test::Doubles values = random_doubles(shape.numel(), -3, 3);
  for (double& value : values) value = value > 2.5 ? test::nan : std::round(value);
  const Array x = channels_last(test::array_of(values, shape, dtype));
  op::ReluPool forward;
  require_as_composed([&] { return forward = {.x = x, .y = images(pooled, dtype), .winners = images(pooled, dtype)}; });
  const Array dy = channels_last(random(pooled, dtype));
  require_as_composed(
      [&] { return op::ReluPoolGrad{.dy = dy, .winners = Array(forward.winners), .dx = images(shape, dtype)}; });
}

TEST_CASE_METHOD(FusedTest, "A convolution with ReLU and pooling equals its parts") {
  const DType dtype = GENERATE(from_range(floating));
  const int64_t count = GENERATE(2, 29);
  const int64_t filters = GENERATE(3, 7, 37);
  // The weight gradient's bands then have an odd number of rows for 7 filters.
  const Shape pooled{count, filters, 14, 19};
  const op::ConvGeometry geometry{.stride = {2, 1}, .padding = 1};
  const Array x = channels_last(random({count, 2, 55, 38}, dtype));
  const Array weight = random({filters, 2, 3, 3}, dtype);
  const Array bias = random({filters}, dtype);
  op::Conv2dReluPool forward;
  require_as_composed([&] {
    return forward = {
               .conv = {.geometry = geometry, .x = x, .weight = weight, .bias = bias, .y = images(pooled, dtype)},
               .winners = images(pooled, dtype)};
  });
  const Array dy = channels_last(random(pooled, dtype));
  require_as_composed([&] {
    return op::Conv2dReluPoolWeightGrad{.grad = {.geometry = geometry,
                                                 .dy = dy,
                                                 .x = x,
                                                 .dweight = blank(weight.shape(), compute_type(dtype)),
                                                 .dbias = blank({filters}, compute_type(dtype))},
                                        .winners = Array(forward.winners)};
  });
}

}  // namespace kernels_fused_test
