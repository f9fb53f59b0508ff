// The CPU's kernels convert 16-bit values as they go. That must give the results of the f32 kernel, which other files
// check against the definitions, rounded once. The compiler fuses multiply-adds as it likes in each dtype's copy of a
// kernel, so the values before rounding need not have the same bits.

#include "tests/core/kernels_support.h"

namespace tessera::test::kernels_narrow_test {
namespace {

using namespace detail;

/// Half the distance from 1 to the next value.
double half_step_of(DType dtype) { return dtype == DType::f16 ? 0x1p-11 : 0x1p-8; }

class NarrowTest : public KernelTest {
 protected:
  static void require_as_in_f32(const Op& op) {
    Op wide = op;
    wide.edit_operands([](Array& array, Access /*access*/) {
      if (!array.defined()) return;
      const Array copy = Array::empty_like(array, is_low_precision(array.dtype()) ? DType::f32 : array.dtype());
      copy_into(copy, array);
      array = copy;
    });
    launch(op);
    launch(wide);
    REQUIRE(op.zip_operands(wide, [](const Array& actual, const Array& expected, Access access) {
      if (!is_output(access) || !actual.defined()) return;
      INFO("the output " << actual.shape() << " in " << actual.dtype());
      const double rounding = is_low_precision(actual.dtype()) ? half_step_of(actual.dtype()) : 0;
      REQUIRE_NEAR(actual, doubles_of(expected), rounding + tolerance_of(DType::f32));
    }));
  }

  Array images(const Shape& shape, DType dtype) { return channels_last(random(shape, dtype)); }
};

TEST_CASE_METHOD(NarrowTest, "16-bit row kernels give the rounded f32 results, at every width of a last vector") {
  const DType dtype = GENERATE(DType::f16, DType::bf16);
  // With fewer than three columns, the terms of the gradient of LayerNorm cancel.
  const int64_t columns = GENERATE(range(3, 19), 1030);
  CAPTURE(columns);
  const Shape shape{5, columns};
  const auto wide = [&](const Shape& sizes) { return random(sizes, DType::f32); };
  const Array x = random(shape, dtype, -4, 4);
  const op::LayerNorm norm{.x = x,
                           .weight = wide({columns}),
                           .bias = wide({columns}),
                           .y = blank(shape, dtype),
                           .mean = wide({5}),
                           .rstd = wide({5})};
  require_as_in_f32(norm);
  require_as_in_f32(op::LayerNormGrad{.dy = random(shape, dtype),
                                      .x = x,
                                      .weight = norm.weight,
                                      .mean = Array(norm.mean),
                                      .rstd = Array(norm.rstd),
                                      .dx = blank(shape, dtype),
                                      .dweight = wide({columns}),
                                      .dbias = wide({columns})});

  const op::CrossEntropy loss{.rule = {.label_smoothing = 0.1},
                              .logits = x,
                              .labels = array_of({0, -100, static_cast<double>(columns - 1), 0, 0}, {5}, DType::i64),
                              .loss = wide({}),
                              .logsumexp = wide({5, 2}),
                              .count = wide({})};
  require_as_in_f32(loss);
  require_as_in_f32(op::CrossEntropyGrad{.rule = loss.rule,
                                         .dloss = wide({}),
                                         .logits = x,
                                         .labels = loss.labels,
                                         .logsumexp = Array(loss.logsumexp),
                                         .count = Array(loss.count),
                                         .dlogits = blank(shape, dtype)});

  const Shape pairs{3, 2 * columns};
  for (const bool interleaved : {false, true}) {
    require_as_in_f32(op::Rotate{
        .interleaved = interleaved, .x = random(pairs, dtype), .table = wide(pairs), .y = blank(pairs, dtype)});
  }
}

TEST_CASE_METHOD(NarrowTest, "16-bit results round ties to even, overflow to infinity and keep NaN") {
  const DType dtype = GENERATE(DType::f16, DType::bf16);
  const double half_step = half_step_of(dtype);
  const double too_large = dtype == DType::f16 ? 65520 : std::numeric_limits<float>::max();
  // A constant row normalises to zeros, so the result is the bias.
  const Doubles bias{1 + half_step, 1 + 3 * half_step, -1 - 1.5 * half_step, too_large, -inf, nan, 0};
  const Array y = blank({1, 7}, dtype);
  launch(op::LayerNorm{.x = array_of(Doubles(7, 1), {1, 7}, dtype),
                       .bias = array_of(bias, {7}, DType::f32),
                       .y = y,
                       .mean = blank({1}, DType::f32),
                       .rstd = blank({1}, DType::f32)});
  REQUIRE_NEAR(y, (Doubles{1, 1 + 4 * half_step, -1 - 2 * half_step, inf, -inf, nan, 0}), 0);
}

TEST_CASE_METHOD(NarrowTest, "16-bit pools and BatchNorm give the rounded f32 results") {
  const DType dtype = GENERATE(DType::f16, DType::bf16);
  const int64_t channels = GENERATE(1, 6, 23);
  const Shape shape{3, channels, 8, 6};
  const Array x = images(shape, dtype);
  for (const auto kind : {op::PoolGeometry::Kind::max, op::PoolGeometry::Kind::average}) {
    for (const int64_t kernel : {2, 3}) {
      const op::PoolGeometry geometry{.kind = kind, .kernel = kernel, .stride = 2, .padding = kernel - 2};
      const Array y = images({3, channels, 4, 3}, dtype);
      require_as_in_f32(op::Pool2d{.geometry = geometry, .x = x, .y = y});
      require_as_in_f32(op::Pool2dGrad{
          .geometry = geometry, .dy = images(y.shape(), dtype), .x = x, .y = y, .dx = images(shape, dtype)});
    }
  }
  const auto per_channel = [&] { return random({channels}, DType::f32); };
  const op::BatchNorm norm{.x = x,
                           .weight = per_channel(),
                           .bias = per_channel(),
                           .y = images(shape, dtype),
                           .mean = per_channel(),
                           .rstd = per_channel()};
  require_as_in_f32(norm);
  require_as_in_f32(op::BatchNormGrad{.dy = images(shape, dtype),
                                      .x = x,
                                      .weight = norm.weight,
                                      .mean = Array(norm.mean),
                                      .rstd = Array(norm.rstd),
                                      .dx = images(shape, dtype),
                                      .dweight = per_channel(),
                                      .dbias = per_channel()});
}

TEST_CASE_METHOD(NarrowTest, "16-bit direct and Winograd convolutions give the rounded f32 results") {
  const DType dtype = GENERATE(DType::f16, DType::bf16);
  const Shape weights = GENERATE(Shape{7, 3, 3, 3}, Shape{37, 2, 3, 3}, Shape{51, 49, 3, 3});
  const op::ConvGeometry geometry{.padding = 1};
  const Shape x{15, weights[1], 8, 7};
  const Shape y{15, weights[0], 8, 7};
  const Array weight = random(weights, dtype);
  require_as_in_f32(op::Conv2d{.geometry = geometry,
                               .x = images(x, dtype),
                               .weight = weight,
                               .bias = random({weights[0]}, dtype),
                               .y = images(y, dtype)});
  require_as_in_f32(
      op::Conv2dInputGrad{.geometry = geometry, .dy = images(y, dtype), .weight = weight, .dx = images(x, dtype)});
  require_as_in_f32(op::Conv2dWeightGrad{
      .geometry = geometry, .dy = images(y, dtype), .x = images(x, dtype), .dweight = blank(weights, dtype)});
}

TEST_CASE_METHOD(NarrowTest, "16-bit attention gives the rounded f32 results, for one query too") {
  // The bf16 instructions need the weights rounded as well. kernels_bf16_test.cpp checks that kernel.
  const ScopedValue widened(context().use_onednn, false);
  const DType dtype = GENERATE(DType::f16, DType::bf16);
  const int64_t length = GENERATE(1, 90);
  const Shape queries{1, 4, length, 21};
  const Shape keys{1, 2, 133, 21};
  const Shape scores{1, 4, length, 133};
  const op::AttentionRule rule{.scale = 0.3, .causal = true, .dropout_scale = 2, .query_offset = 133 - length};
  const op::AttentionInputs in{.q = random(queries, dtype),
                               .k = random(keys, dtype),
                               .v = random(keys, dtype),
                               .mask = random(scores, dtype),
                               .kept = map(Fn::round, {random(scores, dtype, 0, 1)})};
  const Array out = blank(queries, dtype);
  const Array logsumexp = blank({1, 4, length}, DType::f32);
  require_as_in_f32(op::Attention{.rule = rule, .in = in, .out = out, .logsumexp = logsumexp});
  require_as_in_f32(op::AttentionGrad{.rule = rule,
                                      .dout = random(queries, dtype),
                                      .in = in,
                                      .out = out,
                                      .logsumexp = logsumexp,
                                      .dq = blank(queries, dtype),
                                      .dk = blank(keys, dtype),
                                      .dv = blank(keys, dtype)});
}

}  // namespace
}  // namespace tessera::test::kernels_narrow_test
