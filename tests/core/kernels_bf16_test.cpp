#include <algorithm>
#include <map>

#include "core/array/geometry.h"
#include "core/dispatch/backend.h"
#include "tests/core/kernels_support.h"

// Most of these sizes take the bf16 instructions on a processor that has them, and are widened on any other.
namespace tessera::test::kernels_bf16_test {
namespace {

using namespace detail;

class Bf16Test : public KernelTest {
 protected:
  /// Their sums are exact in f32, in any order, and soon too long for bf16.
  Array whole_numbers(const Shape& shape) {
    Doubles values = random_doubles(shape.numel(), -3, 9);
    for (double& value : values) value = std::floor(value);
    return array_of(values, shape, DType::bf16);
  }
};

Array exact(const Array& array) { return cast(array, DType::f64); }

/// The result of rounding once.
Doubles rounded(const Array& array, DType dtype) { return doubles_of(cast(array, dtype)); }

TEST_CASE_METHOD(Bf16Test, "bf16 products sum in f32 and round once", "[math]") {
  const auto [batch, m, k, n] = GENERATE(table<int64_t, int64_t, int64_t, int64_t>(
      {{1, 37, 2501, 32}, {1, 40, 107, 51}, {1, 130, 67, 193}, {3, 65, 64, 66}}));
  const auto [by_columns_a, by_columns_b] = GENERATE(table<bool, bool>({{false, false}, {false, true}, {true, false}}));
  CAPTURE(batch, m, k, n, by_columns_a, by_columns_b);
  const Array a = by_columns_a ? whole_numbers({batch, k, m}).transpose(1, 2) : whole_numbers({batch, m, k});
  const Array b = by_columns_b ? whole_numbers({batch, n, k}).transpose(1, 2) : whole_numbers({batch, k, n});
  const Array bias = whole_numbers({n});

  const Array expected = blank({batch, m, n}, DType::f64);
  const Array out = blank(expected.shape(), DType::bf16);
  matmul_into(expected, exact(a), exact(b), exact(bias));
  matmul_into(out, a, b, bias);
  REQUIRE_NEAR(out, rounded(expected, DType::bf16), 0);

  for (const DType dtype : {DType::f32, DType::bf16}) {
    CAPTURE(dtype);
    const Array total = cast(whole_numbers(expected.shape()), dtype);
    copy_into(expected, total);
    matmul_into(expected, exact(a), exact(b), {}, true);
    matmul_into(total, a, b, {}, true);
    REQUIRE_NEAR(total, rounded(expected, dtype), 0);
  }
}

TEST_CASE_METHOD(Bf16Test, "bf16 products of any depth read nothing beside their operands", "[math]") {
  // The instructions take terms in pairs, so an odd depth or offset puts a NaN next to a term.
  const auto inside_nans = [&](const Array& matrix, bool by_columns) {
    const Array rows = by_columns ? matrix.transpose(1, 2) : matrix;
    const Array frame = blank({1, rows.size(1) + 2, rows.size(2) + 3}, DType::bf16);
    const Array inner = frame.narrow(1, 1, rows.size(1)).narrow(2, 1, rows.size(2));
    copy_into(inner, rows);
    return by_columns ? inner.transpose(1, 2) : inner;
  };
  // These are at the edges of a vector, and of each layout's blocks.
  for (const int64_t k : {1, 2, 3, 7, 8, 9, 15, 31, 32, 33, 383, 385, 511, 513, 1027}) {
    const Array a = whole_numbers({1, 33 + k * 5 % 83, k});
    const Array b = whole_numbers({1, k, 2 + k * 11 % 71});
    const Array expected = blank({1, a.size(1), b.size(2)}, DType::f64);
    matmul_into(expected, exact(a), exact(b));
    for (int layout = 0; layout < 4; ++layout) {
      CAPTURE(k, layout);
      const Array out = blank(expected.shape(), DType::f32);
      matmul_into(out, inside_nans(a, layout / 2 == 0), inside_nans(b, layout % 2 == 0));
      REQUIRE_NEAR(out, doubles_of(expected), 0);
    }
  }
}

TEST_CASE_METHOD(Bf16Test, "bf16 convolutions sum in f32 and round once", "[math]") {
  const auto [channels, filters, side, stride, groups] =
      GENERATE(table<int64_t, int64_t, int64_t, int64_t, int64_t>({{32, 80, 3, 1, 1},
                                                                   {64, 48, 1, 1, 1},
                                                                   {16, 48, 3, 2, 1},
                                                                   {32, 64, 3, 1, 2},
                                                                   {70, 33, 1, 1, 1},
                                                                   {3, 64, 3, 1, 1}}));
  CAPTURE(channels, filters, side, stride, groups);
  const op::ConvGeometry geometry{.stride = stride, .padding = side / 2, .groups = groups};
  const Array x = whole_numbers({3, channels, 10, 12});
  const Array weight = whole_numbers({filters, channels / groups, side, side});
  const Array bias = whole_numbers({filters});
  const Array dy = whole_numbers({3, filters, 10 / stride, 12 / stride});
  const auto passes = [&](DType dtype) {
    const Array y = channels_last(blank(dy.shape(), dtype));
    const Array dx = channels_last(blank(x.shape(), dtype));
    const Array dweight = blank(weight.shape(), dtype);
    const Array wide_dweight = blank(weight.shape(), compute_type(dtype));
    const Array inputs = channels_last(x, dtype);
    const Array slopes = channels_last(dy, dtype);
    const Array weights = cast(weight, dtype);
    launch(op::Conv2d{.geometry = geometry, .x = inputs, .weight = weights, .bias = cast(bias, dtype), .y = y});
    launch(op::Conv2dInputGrad{.geometry = geometry, .dy = slopes, .weight = weights, .dx = dx});
    for (const Array& out : {dweight, wide_dweight})
      launch(op::Conv2dWeightGrad{.geometry = geometry, .dy = slopes, .x = inputs, .dweight = out});
    return std::array{y, dx, dweight, wide_dweight};
  };
  const auto actual = passes(DType::bf16);
  const auto expected = passes(DType::f64);
  for (size_t pass = 0; pass < actual.size(); ++pass) {
    CAPTURE(pass);
    REQUIRE_NEAR(actual[pass], rounded(expected[pass], actual[pass].dtype()), 0);
  }
}

TEST_CASE_METHOD(Bf16Test, "bf16 attention stays close to f64, and repeats its bits", "[math]") {
  const auto [queries, keys, key_size, value_size, causal, packed] =
      GENERATE(table<int64_t, int64_t, int64_t, int64_t, bool, bool>({{256, 256, 32, 32, true, false},
                                                                      {259, 300, 48, 16, false, false},
                                                                      {270, 401, 16, 32, true, true},
                                                                      {257, 257, 16, 16, false, true},
                                                                      {65, 65, 64, 64, false, false},
                                                                      {33, 47, 21, 7, true, false},
                                                                      {145, 145, 5, 35, true, true}}));
  const bool has_mask_and_dropout = queries < 256 && GENERATE(false, true);
  CAPTURE(queries, keys, causal, packed, has_mask_and_dropout);
  const op::AttentionRule rule{.scale = 1.5,
                               .causal = causal,
                               .dropout_scale = has_mask_and_dropout ? 2.0 : 1.0,
                               .query_offset = causal ? keys - queries : 0};
  const auto heads = [&](int64_t count, int64_t length, int64_t size) {
    return random({2, length, count, size}, DType::bf16).transpose(1, 2);
  };
  const Array q = heads(4, queries, key_size);
  const Array k = heads(2, keys, key_size);
  const Array v = heads(2, keys, value_size);
  const Array dout = heads(4, queries, value_size);
  const Array mask = random({2, 4, queries, keys}, DType::bf16);
  const Array kept = random(mask.shape(), DType::i64, 0, 2);
  Doubles positions(2 * keys);
  for (int64_t i = 0; i < 2 * keys; ++i) positions[i] = static_cast<double>(i < keys ? i % 150 : (i - keys) % 37);

  const auto passes = [&](DType dtype) {
    const auto blank_like = [&](const Array& array) {
      const Array out = Array::empty_like(array, dtype);
      fill(out, nan);
      return out;
    };
    op::AttentionInputs in{.q = cast(q, dtype), .k = cast(k, dtype), .v = cast(v, dtype)};
    if (packed) in.positions = array_of(positions, {2, keys}, DType::i64);
    if (has_mask_and_dropout) {
      in.mask = cast(mask, dtype);
      in.kept = cast(kept, dtype);
    }
    const op::AttentionGrad grad{.rule = rule,
                                 .dout = cast(dout, dtype),
                                 .in = in,
                                 .out = blank_like(dout),
                                 .logsumexp = blank(q.select(3, 0).shape(), compute_type(dtype)),
                                 .dq = blank_like(q),
                                 .dk = blank_like(k),
                                 .dv = blank_like(v)};
    launch(op::Attention{.rule = rule, .in = in, .out = Array(grad.out), .logsumexp = Array(grad.logsumexp)});
    launch(grad);
    return std::array<Array, 5>{grad.out, grad.logsumexp, grad.dq, grad.dk, grad.dv};
  };
  const auto actual = passes(DType::bf16);
  const auto again = passes(DType::bf16);
  const auto expected = passes(DType::f64);
  for (size_t result = 0; result < actual.size(); ++result) {
    CAPTURE(result);
    REQUIRE_NEAR(actual[result], doubles_of(expected[result]), tolerance_of(actual[result].dtype()));
    REQUIRE_NEAR(again[result], doubles_of(actual[result]), 0);
  }
}

TEST_CASE_METHOD(Bf16Test, "bf16 attention ignores the keys after the last that a query sees", "[math]") {
  const Array q = random({1, 1, 33, 16}, DType::bf16);
  const Array cache = blank({1, 1, 64, 16}, DType::bf16);
  copy_into(cache.narrow(2, 0, 33), q);
  const auto passes = [&](const Array& keys) {
    const auto like = [](const Array& array) { return blank(array.shape(), DType::bf16); };
    const op::AttentionGrad grad{.rule = {.causal = true},
                                 .dout = q,
                                 .in = {.q = q, .k = keys, .v = keys},
                                 .out = like(q),
                                 .logsumexp = blank({1, 1, 33}, DType::f32),
                                 .dq = like(q),
                                 .dk = like(keys),
                                 .dv = like(keys)};
    launch(op::Attention{.rule = grad.rule, .in = grad.in, .out = Array(grad.out), .logsumexp = Array(grad.logsumexp)});
    launch(grad);
    return std::array<Array, 4>{grad.out, grad.dq, grad.dk.narrow(2, 0, 33), grad.dv.narrow(2, 0, 33)};
  };
  const auto actual = passes(cache);
  const auto expected = passes(q);
  for (size_t i = 0; i < actual.size(); ++i) REQUIRE_NEAR(actual[i], doubles_of(expected[i]), 0);
}

TEST_CASE("bf16 kernels run on the instructions that the backend names", "[math]") {
  // The instructions take a subnormal input for zero, and widening keeps it.
  const auto facts = cpu_backend().describe();
  const bool is_native = std::map(facts.begin(), facts.end()).at("CPU bf16").starts_with("native");
  constexpr double subnormal = 0x1p-128;
  const auto full = [](const Shape& shape, double value) { return full_array(shape, value, DType::bf16, device()); };
  const auto require_all = [&](const Array& out, double widened) {
    REQUIRE_NEAR(out, Doubles(out.numel(), is_native ? 0 : widened), 0);
  };

  const Array product = blank({1, 64, 64}, DType::bf16);
  matmul_into(product, full(product.shape(), subnormal), full(product.shape(), 0x1p100));
  require_all(product, 0x1p-22);

  const Array y = channels_last(blank({1, 64, 8, 8}, DType::bf16));
  launch(op::Conv2d{.x = channels_last(full(y.shape(), subnormal)), .weight = full({64, 64, 1, 1}, 0x1p100), .y = y});
  require_all(y, 0x1p-22);

  const Array out = blank({1, 1, 256, 16}, DType::bf16);
  launch(op::Attention{.in = {.q = full(out.shape(), 0), .k = full(out.shape(), 0), .v = full(out.shape(), subnormal)},
                       .out = out,
                       .logsumexp = blank({1, 1, 256}, DType::f32)});
  require_all(out, subnormal);
}

}  // namespace
}  // namespace tessera::test::kernels_bf16_test
