#include <map>
#include <thread>

#include "core/array/geometry.h"
#include "core/dispatch/backend.h"
#include "tests/core/kernels_support.h"

namespace tessera::test::kernels_products_test {
namespace {

using namespace detail;

/// Adds the batched product of `a` and `b` to `out`.
void add_products(Doubles& out, const Array& a, const Array& b) {
  const Doubles left = doubles_of(a);
  const Doubles right = doubles_of(b);
  const auto [m, k, n] = std::array{a.size(1), a.size(2), b.size(2)};
  for (int64_t row = 0; row < a.size(0) * m; ++row) {
    double* sums = &out[row * n];
    for (int64_t i = 0; i < k; ++i) {
      const double factor = left[row * k + i];
      const double* terms = &right[(row / m * k + i) * n];
      for (int64_t j = 0; j < n; ++j) sums[j] += factor * terms[j];
    }
  }
}

TEST_CASE_METHOD(KernelTest, "Matmul handles every operand layout", "[device][math]") {
  const DType dtype = GENERATE(DType::f64, DType::f32, DType::bf16);
  // Batch, m, k, n.
  const Shape sizes = GENERATE(Shape{1, 131, 70, 67}, Shape{1, 9, 400, 150}, Shape{2, 70, 65, 50},
                               Shape{40, 17, 33, 19}, Shape{1, 1, 300, 230}, Shape{3, 200, 30, 1}, Shape{1, 90, 1, 80});
  const auto [batch, m, k, n] = std::array{sizes[0], sizes[1], sizes[2], sizes[3]};
  const std::vector<std::pair<Array, Array>> operands{
      {random({batch, m, k}, dtype), random({batch, n, k}, dtype).transpose(1, 2)},
      {random({batch, k, m}, dtype).transpose(1, 2), random({k, n}, dtype).expand({batch, k, n})},
      {random({k, m + 3}, dtype).narrow(1, 1, m).transpose(0, 1).expand({batch, m, k}),
       random({batch, n, k + 5}, dtype).narrow(2, 2, k).transpose(1, 2)},
      {random({m, batch, k}, dtype).transpose(0, 1), random({batch, k, n + 1}, dtype).narrow(2, 1, n)},
  };
  for (const auto& [a, b] : operands) {
    CAPTURE(dtype, sizes, a.strides(), b.strides());
    Doubles product(batch * m * n);
    add_products(product, a, b);
    const auto plus_product = [&](const Array& addend) {
      Doubles sums = doubles_of(addend.expand({a.size(0), a.size(1), b.size(2)}));
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += product[i];
      return sums;
    };

    const Array bias = random({n}, dtype);
    const Array out = blank({batch, m, n}, dtype);
    matmul_into(out, a, b, bias);
    REQUIRE_NEAR(out, plus_product(bias), tolerance_of(dtype));

    const Array total = random({batch, m, n}, compute_type(dtype));
    const Doubles expected = plus_product(total);
    matmul_into(total, a, b, {}, true);
    REQUIRE_NEAR(total, expected, tolerance_of(total.dtype()));
  }
}

TEST_CASE_METHOD(KernelTest, "Matmul handles long sums over several blocks, with ragged edges", "[device]") {
  const auto [m, k, n] = GENERATE(table<int64_t, int64_t, int64_t>({{301, 515, 131}, {129, 513, 1043}}));
  const ScopedValue threads(context().threads, m < n ? 1 : 3);
  const Array b = random({1, k, n + 1}, DType::f32).narrow(2, 1, n);
  const Array rows = random({1, m, k}, DType::f32);
  Doubles expected(m * n);
  add_products(expected, rows, b);
  const Array out = blank({1, m, n}, DType::f32);
  matmul_into(out, rows, b);
  REQUIRE_NEAR(out, expected, tolerance_of(DType::f32));

  matmul_into(out, contiguous(rows.transpose(1, 2)).transpose(1, 2), b, {}, true);
  for (double& sum : expected) sum *= 2;
  REQUIRE_NEAR(out, expected, tolerance_of(DType::f32));
}

TEST_CASE_METHOD(KernelTest, "Matmul is right at every edge of a tile or block, with the same bits for any threads") {
  const DType dtype = GENERATE(DType::f64, DType::f32, DType::bf16, DType::f16);
  // The packed product has a second bf16 kernel, for AVX512-BF16. It is switched on and off with oneDNN.
  const auto facts = cpu_backend().describe();
  const bool has_pairs = std::map(facts.begin(), facts.end()).at("CPU bf16").ends_with("AVX512-BF16");
  const bool is_native = dtype == DType::bf16 && has_pairs && GENERATE(false, true);
  const ScopedValue kernels(context().use_onednn, is_native);
  // Batch, m, k, n. These have several blocks of rows, of columns and of terms, and one column.
  std::vector<Shape> cases{{1, 1600, 258, 17}, {1, 35, 3, 2100}, {3, 50, 530, 41}, {1, 200, 300, 1}, {2, 1, 5000, 1}};
  if (dtype == DType::f32 || is_native) cases.push_back({1, 1400, is_native ? 515 : 257, 130});
  // These end just past a group of strips, and the second has several of the deepest blocks.
  cases.insert(cases.end(), {{1, 98, 200, 19}, {1, 97, 1300, 5}});
  for (int64_t m = 1; m <= 29; ++m) cases.push_back({1, m, 1 + m * 7 % 19, 1 + m * 11 % 67});
  const auto on_cpu = [&](const Shape& shape) { return to_device(random(shape, dtype), Device::cpu()); };
  const auto in_layout = [](const Array& matrices, bool by_rows) {
    return by_rows ? matrices : clone(contiguous(matrices.transpose(1, 2))).transpose(1, 2);
  };
  for (const Shape& sizes : cases) {
    const Array a = on_cpu({sizes[0], sizes[1], sizes[2]});
    const Array b = on_cpu({sizes[0], sizes[2], sizes[3]});
    const Array bias = on_cpu({sizes[3]});
    const Array start = on_cpu({sizes[0], sizes[1], sizes[3]});
    Doubles product(start.numel());
    add_products(product, a, b);
    Doubles total = doubles_of(start);
    const Doubles biases = doubles_of(bias);
    for (size_t i = 0; i < total.size(); ++i) total[i] += product[i] + biases[i % biases.size()];

    for (int layout = 0; layout < 4; ++layout) {
      CAPTURE(dtype, sizes, layout);
      const Array left = in_layout(a, layout / 2 == 0);
      const Array right = in_layout(b, layout % 2 == 0);
      const auto multiply = [&](int thread_count) {
        const ScopedValue threads(context().threads, thread_count);
        Array out = full_array(start.shape(), nan, compute_type(dtype), Device::cpu());
        matmul_into(out, left, right);
        return out;
      };
      const Array alone = multiply(1);
      REQUIRE_NEAR(alone, product, tolerance_of(alone.dtype()));
      REQUIRE_NEAR(multiply(layout % 2 == 0 ? 2 : 12), doubles_of(alone), 0);

      const Array sum = clone(start);
      matmul_into(sum, left, right, bias, true);
      REQUIRE_NEAR(sum, total, tolerance_of(dtype));
    }
  }
}

TEST_CASE_METHOD(KernelTest, "Matmul gives a small batch of a wide layer the same bits as a larger one") {
  const DType dtype = GENERATE(DType::f64, DType::f32);
  const auto [m, k, n] = GENERATE(table<int64_t, int64_t, int64_t>({{32, 257, 133}, {112, 701, 451}}));
  const bool has_bias = GENERATE(false, true);
  CAPTURE(dtype, m, has_bias);
  const auto on_cpu = [&](const Shape& shape) { return to_device(random(shape, dtype), Device::cpu()); };
  const Array a = on_cpu({1, m + 1, k});
  const Array b = on_cpu({1, n, k + 3}).narrow(2, 1, k).transpose(1, 2);
  const Array bias = has_bias ? on_cpu({n}) : Array();
  const auto multiply = [&](int64_t rows, int thread_count) {
    const ScopedValue threads(context().threads, thread_count);
    const Array out = full_array({1, rows, b.size(2)}, nan, dtype, Device::cpu());
    matmul_into(out, a.narrow(1, 0, rows), b, bias);
    return out;
  };
  const Doubles expected = doubles_of(multiply(m + 1, 1).narrow(1, 0, m));
  for (const int threads : {1, 2, 7}) REQUIRE_NEAR(multiply(m, threads), expected, 0);
}

TEST_CASE_METHOD(KernelTest, "Matmul of a few rows is right, with the same bits for any threads and other rows") {
  // With AVX512-BF16, some of these would have too many rows for the thin kernel.
  const ScopedValue widened(context().use_onednn, false);
  const DType dtype = GENERATE(DType::f32, DType::bf16, DType::f16);
  const bool by_columns = GENERATE(true, false);
  const auto [batch, m, k, n] = GENERATE(table<int64_t, int64_t, int64_t, int64_t>(
      {{1, 1, 131, 1061}, {1, 13, 330, 333}, {5, 2, 64, 320}, {2, 7, 999, 33}}));
  CAPTURE(dtype, by_columns, batch, m, k, n);
  const auto on_cpu = [&](const Shape& shape) { return to_device(random(shape, dtype), Device::cpu()); };
  const Array a = on_cpu({batch, m, k});
  const Array b = by_columns ? on_cpu({batch, n, k + 3}).narrow(2, 1, k).transpose(1, 2)
                             : on_cpu({batch, k, n + 3}).narrow(2, 1, n);
  const auto multiply = [&](const Array& rows, int thread_count, DType out_type) {
    const ScopedValue threads(context().threads, thread_count);
    Array out = Array::empty(with_size(rows.shape(), 2, b.size(2)), out_type, Device::cpu());
    matmul_into(out, rows, b);
    return out;
  };
  Doubles expected(batch * m * n);
  add_products(expected, a, b);
  REQUIRE_NEAR(multiply(a, 2, dtype), expected, tolerance_of(dtype));
  const Array wide = multiply(a, 1, DType::f32);
  REQUIRE_NEAR(wide, expected, tolerance_of(DType::f32));
  REQUIRE(doubles_of(multiply(a, 3, DType::f32)) == doubles_of(wide));
  REQUIRE(doubles_of(multiply(a.narrow(1, m - 1, 1), 2, DType::f32)) == doubles_of(wide.narrow(1, m - 1, 1)));
}

TEST_CASE_METHOD(KernelTest, "Ranks multiply at the same time and get the same bits", "[math]") {
  const Array a = to_device(random({150, 300}, DType::f32), Device::cpu());
  const bool use_onednn = context().use_onednn;
  const auto multiply = [&](Doubles& result) {
    context().threads = 2;
    context().use_onednn = use_onednn;
    const Array out = Array::empty({150, 150}, DType::f32, Device::cpu());
    for (int repeat = 0; repeat < 5; ++repeat) matmul_into(out, a, a.transpose(0, 1));
    result = doubles_of(out);
  };
  std::vector<Doubles> results(4);
  multiply(results[0]);
  std::vector<std::jthread> ranks;
  for (size_t rank = 1; rank < results.size(); ++rank) ranks.emplace_back(multiply, std::ref(results[rank]));
  ranks.clear();
  REQUIRE(std::count(results.begin(), results.end(), results[0]) == 4);
}

struct ConvCase {
  const char* name;
  Shape x;
  Shape weight;
  op::ConvGeometry geometry;

  Shape y() const {
    const auto [stride, padding, dilation, groups] = geometry;
    return {x[0], weight[0], (x[2] + 2 * padding.height - (weight[2] - 1) * dilation.height - 1) / stride.height + 1,
            (x[3] + 2 * padding.width - (weight[3] - 1) * dilation.width - 1) / stride.width + 1};
  }
};

/// All three passes, from one walk over the terms of the convolution.
struct ConvReference {
  Doubles y;
  Doubles dx;
  Doubles dweight;
  Doubles dbias;

  ConvReference(const ConvCase& conv, const Doubles& x, const Doubles& weight, const Doubles& bias, const Doubles& dy)
      : y(dy.size()), dx(x.size()), dweight(weight.size()), dbias(bias.size()) {
    const auto [stride, padding, dilation, groups] = conv.geometry;
    const auto [filters, depth, taps, kernel_width] =
        std::array{conv.weight[0], conv.weight[1], conv.weight[2] * conv.weight[3], conv.weight[3]};
    const auto [height, width, rows, columns] = std::array{conv.x[2], conv.x[3], conv.y()[2], conv.y()[3]};
    for (int64_t out = 0; out < std::ssize(y); ++out) {
      const int64_t filter = out / (rows * columns) % filters;
      const int64_t plane = (out / (rows * columns * filters) * groups + filter / (filters / groups)) * depth;
      const double slope = dy[out];
      double sum = bias[filter];
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t i = out / columns % rows * stride.height - padding.height + tap / kernel_width * dilation.height;
        const int64_t j = out % columns * stride.width - padding.width + tap % kernel_width * dilation.width;
        if (i < 0 || i >= height || j < 0 || j >= width) continue;
        const int64_t pixel = (plane * height + i) * width + j;
        const int64_t first = filter * depth * taps + tap;
        const double* inputs = &x[pixel];
        const double* weights = &weight[first];
        double* input_grads = &dx[pixel];
        double* weight_grads = &dweight[first];
        for (int64_t c = 0; c < depth; ++c) {
          sum += inputs[c * height * width] * weights[c * taps];
          input_grads[c * height * width] += slope * weights[c * taps];
          weight_grads[c * taps] += slope * inputs[c * height * width];
        }
      }
      y[out] = sum;
      dbias[filter] += slope;
    }
  }
};

TEST_CASE_METHOD(KernelTest, "Convolution and its gradients match the definition", "[device][math]") {
  const std::vector<ConvCase> cases{
      {"few channels and filters", {4, 3, 20, 24}, {6, 3, 5, 5}, {}},
      {"few filters, odd width", {3, 2, 19, 23}, {3, 2, 3, 5}, {.padding = {1, 2}}},
      {"few filters, strided", {3, 1, 30, 32}, {2, 1, 3, 3}, {.stride = 2, .padding = 1}},
      {"few channels", {7, 6, 14, 14}, {16, 6, 5, 5}, {}},
      {"few channels, padded and strided", {6, 5, 21, 18}, {20, 5, 4, 3}, {.stride = {2, 3}, .padding = {1, 2}}},
      {"stem", {2, 3, 15, 17}, {70, 3, 3, 3}, {.padding = 1}},
      {"patches", {3, 3, 17, 18}, {40, 3, 4, 4}, {.stride = 4}},
      {"pointwise", {2, 40, 9, 7}, {33, 40, 1, 1}, {}},
      {"strided and dilated",
       {2, 20, 15, 16},
       {24, 20, 3, 2},
       {.stride = {2, 3}, .padding = {2, 1}, .dilation = {2, 3}}},
      {"grouped", {3, 24, 10, 9}, {18, 8, 3, 3}, {.padding = 1, .groups = 3}},
      {"depthwise", {6, 35, 12, 12}, {35, 1, 3, 3}, {.stride = 2, .padding = 1, .groups = 35}},
      {"padding wider than the kernel", {4, 17, 5, 5}, {5, 17, 2, 2}, {.padding = 3}},
      {"large weights", {2, 70, 5, 6}, {65, 70, 3, 3}, {.stride = 2, .padding = 1}},
      {"many 3x3 tiles", {2, 51, 15, 10}, {49, 51, 3, 3}, {.padding = 1}},
      {"many 3x3 tiles, uneven padding", {3, 48, 10, 9}, {70, 48, 3, 3}, {.padding = {0, 2}}},
      {"many 3x3 tiles, few panels", {5, 50, 16, 16}, {48, 50, 3, 3}, {.padding = 1}},
      {"few 3x3 tiles, deep", {17, 139, 4, 4}, {83, 139, 3, 3}, {.padding = 1}},
      {"vectors of images", {16, 3, 12, 13}, {6, 3, 5, 5}, {}},
      {"vectors of images, the last not full", {29, 6, 9, 7}, {17, 6, 3, 4}, {.padding = {1, 2}}},
      {"vectors of images, strided", {15, 2, 14, 17}, {4, 2, 2, 3}, {.stride = {3, 2}, .padding = {3, 4}}},
      {"vectors of images, one filter", {32, 1, 6, 1}, {1, 1, 3, 1}, {.padding = {2, 0}}},
      {"many filters, several bands", {2, 2, 21, 20}, {90, 2, 2, 3}, {.padding = 1}},
      {"few channels, several bands", {2, 2, 40, 37}, {9, 2, 3, 3}, {.padding = 1}},
  };
  for (const ConvCase& conv : cases) {
    // Values that every dtype holds exactly, so that one reference serves them all.
    const auto exact = [&](const Shape& shape) { return doubles_of(random(shape, DType::bf16, -1, 1)); };
    const Doubles x = exact(conv.x);
    const Doubles weight = exact(conv.weight);
    const Doubles bias = exact({conv.weight[0]});
    const Doubles dy = exact(conv.y());
    const ConvReference expected(conv, x, weight, bias, dy);
    for (const DType dtype : {DType::f64, DType::f32, DType::bf16}) {
      CAPTURE(conv.name, dtype);
      const DType wide = compute_type(dtype);
      const Array inputs = channels_last(array_of(x, conv.x, dtype));
      const Array weights = array_of(weight, conv.weight, dtype);
      const Array slopes = channels_last(array_of(dy, conv.y(), dtype));
      const Array y = channels_last(blank(conv.y(), dtype));
      const Array dx = channels_last(blank(conv.x, dtype));
      const Array dweight = blank(conv.weight, wide);
      const Array dbias = blank({conv.weight[0]}, wide);
      launch(op::Conv2d{.geometry = conv.geometry,
                        .x = inputs,
                        .weight = weights,
                        .bias = array_of(bias, dbias.shape(), dtype),
                        .y = y});
      launch(op::Conv2dInputGrad{.geometry = conv.geometry, .dy = slopes, .weight = weights, .dx = dx});
      launch(op::Conv2dWeightGrad{
          .geometry = conv.geometry, .dy = slopes, .x = inputs, .dweight = dweight, .dbias = dbias});
      REQUIRE_NEAR(y, expected.y, tolerance_of(dtype));
      REQUIRE_NEAR(dx, expected.dx, tolerance_of(dtype));
      REQUIRE_NEAR(dweight, expected.dweight, tolerance_of(dtype));
      REQUIRE_NEAR(dbias, expected.dbias, tolerance_of(wide));
      // f64 reaches the direct kernels, and a GPU takes filters in either layout.
      if (device().is_cpu() || dtype == DType::f32) continue;
      const Array dfilter = channels_last(blank(conv.weight, dtype));
      for (const Array& out : {y, dx}) fill(out, nan);
      launch(op::Conv2d{.geometry = conv.geometry,
                        .x = inputs,
                        .weight = channels_last(weights),
                        .bias = array_of(bias, dbias.shape(), dtype),
                        .y = y});
      launch(op::Conv2dInputGrad{.geometry = conv.geometry, .dy = slopes, .weight = channels_last(weights), .dx = dx});
      launch(op::Conv2dWeightGrad{.geometry = conv.geometry, .dy = slopes, .x = inputs, .dweight = dfilter});
      REQUIRE_NEAR(y, expected.y, tolerance_of(dtype));
      REQUIRE_NEAR(dx, expected.dx, tolerance_of(dtype));
      REQUIRE_NEAR(dfilter, expected.dweight, tolerance_of(dtype));
    }
  }
}

TEST_CASE_METHOD(KernelTest, "A convolution's weight gradient is right when most of the output's is zero") {
  const ConvCase conv = GENERATE(ConvCase{"one pass", {7, 3, 20, 19}, {6, 3, 5, 5}, {}},
                                 ConvCase{"long patches", {5, 7, 13, 12}, {10, 7, 5, 4}, {.stride = 2, .padding = 2}},
                                 ConvCase{"tiny output", {3, 3, 12, 12}, {19, 3, 4, 4}, {.stride = 4}},
                                 ConvCase{"several bands", {3, 1, 40, 37}, {9, 1, 3, 3}, {.padding = 1}});
  const bool has_infinity = GENERATE(false, true);
  Doubles x = doubles_of(random(conv.x, DType::bf16));
  // Zero times infinity is NaN, so these zeros must not be skipped.
  if (has_infinity) x[x.size() - 5 * conv.x[3] - 5] = inf;
  Doubles dy = doubles_of(random(conv.y(), DType::bf16));
  // The first image stays dense.
  for (size_t i = dy.size() / conv.x[0]; i < dy.size(); ++i) dy[i] = dy[i] > 0.6 ? dy[i] : 0;
  const ConvReference expected(conv, x, Doubles(conv.weight.numel()), Doubles(conv.weight[0]), dy);
  for (const DType dtype : {DType::f64, DType::f32, DType::bf16}) {
    CAPTURE(conv.name, has_infinity, dtype);
    const op::Conv2dWeightGrad grad{.geometry = conv.geometry,
                                    .dy = channels_last(array_of(dy, conv.y(), dtype)),
                                    .x = channels_last(array_of(x, conv.x, dtype)),
                                    .dweight = blank(conv.weight, compute_type(dtype)),
                                    .dbias = blank({conv.weight[0]}, compute_type(dtype))};
    launch(grad);
    REQUIRE_NEAR(grad.dweight, expected.dweight, tolerance_of(compute_type(dtype)));
    REQUIRE_NEAR(grad.dbias, expected.dbias, tolerance_of(compute_type(dtype)));
  }
}

TEST_CASE_METHOD(KernelTest, "A large f32 convolution stays close to f64", "[device][heavy]") {
  // Enough tiles for several chunks of Winograd's method, which f64 does not use, and so too many for plain loops.
  const ConvCase conv{"large", {9, 130, 31, 32}, {67, 130, 3, 3}, {.padding = 1}};
  const Array x = random(conv.x, DType::f32, 0, 1);
  const Array weight = random(conv.weight, DType::f32);
  const Array dy = random(conv.y(), DType::f32);
  const auto passes = [&](DType dtype) {
    const Array y = channels_last(blank(conv.y(), dtype));
    const Array dx = channels_last(blank(conv.x, dtype));
    const Array dweight = blank(conv.weight, dtype);
    launch(op::Conv2d{.geometry = conv.geometry, .x = channels_last(x, dtype), .weight = cast(weight, dtype), .y = y});
    launch(op::Conv2dInputGrad{
        .geometry = conv.geometry, .dy = channels_last(dy, dtype), .weight = cast(weight, dtype), .dx = dx});
    launch(op::Conv2dWeightGrad{
        .geometry = conv.geometry, .dy = channels_last(dy, dtype), .x = channels_last(x, dtype), .dweight = dweight});
    return std::array{y, dx, dweight};
  };
  const auto expected = passes(DType::f64);
  for (const int threads : {1, 2, 6}) {
    const ScopedValue<int> team(context().threads, threads);
    const auto actual = passes(DType::f32);
    for (size_t pass = 0; pass < actual.size(); ++pass) {
      CAPTURE(threads, pass);
      REQUIRE_NEAR(actual[pass], doubles_of(expected[pass]), tolerance_of(DType::f32));
    }
  }
}

/// Attention and its gradient, one query at a time.
struct AttentionReference {
  Doubles out;
  Doubles dq;
  Doubles dk;
  Doubles dv;

  AttentionReference(const op::AttentionRule& rule, const op::AttentionInputs& in, const Doubles& dout)
      : out(dout.size()), dq(in.q.numel()), dk(in.k.numel()), dv(in.v.numel()) {
    const auto [queries, keys, depth, width] = std::array{in.q.size(2), in.k.size(2), in.k.size(3), in.v.size(3)};
    const int64_t rows = in.q.numel() / depth;
    const Doubles q = doubles_of(in.q);
    const Doubles k = doubles_of(in.k);
    const Doubles v = doubles_of(in.v);
    const Doubles mask = in.mask.defined() ? doubles_of(in.mask) : Doubles(rows * keys);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t first_key = row / queries * keys;
      Doubles weights(rule.causal ? std::min(keys, row % queries + 1) : keys);
      double total = 0;
      for (int64_t j = 0; j < std::ssize(weights); ++j) {
        weights[j] =
            std::exp(rule.scale * dot(&q[row * depth], &k[(first_key + j) * depth], depth) + mask[row * keys + j]);
        total += weights[j];
      }
      if (total == 0) continue;
      for (int64_t j = 0; j < std::ssize(weights); ++j)
        add(&out[row * width], weights[j] / total, &v[(first_key + j) * width], width);
      const double* slopes = &dout[row * width];
      const double overlap = dot(slopes, &out[row * width], width);
      for (int64_t j = 0, key = first_key; j < std::ssize(weights); ++j, ++key) {
        const double slope = rule.scale * weights[j] / total * (dot(slopes, &v[key * width], width) - overlap);
        add(&dv[key * width], weights[j] / total, slopes, width);
        add(&dq[row * depth], slope, &k[key * depth], depth);
        add(&dk[key * depth], slope, &q[row * depth], depth);
      }
    }
  }

  static double dot(const double* a, const double* b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
    return sum;
  }

  static void add(double* sums, double factor, const double* terms, int64_t count) {
    for (int64_t i = 0; i < count; ++i) sums[i] += factor * terms[i];
  }
};

TEST_CASE_METHOD(KernelTest, "Attention matches the definition across blocks of queries", "[device]") {
  // Queries, keys, key size, value size.
  const std::vector<Shape> cases{{65, 65, 64, 64}, {150, 90, 16, 24}, {80, 170, 21, 7}};
  const bool causal = GENERATE(false, true);
  const bool masked = GENERATE(false, true);
  const op::AttentionRule rule{.scale = 0.3, .causal = causal};
  for (const Shape& sizes : cases) {
    for (const DType dtype : {DType::f64, DType::f32, DType::f16}) {
      CAPTURE(sizes, dtype, causal, masked);
      const auto heads = [&](int64_t length, int64_t size) {
        return random({2, length, 2, size}, dtype).transpose(1, 2);
      };
      op::AttentionInputs in{
          .q = heads(sizes[0], sizes[2]), .k = heads(sizes[1], sizes[2]), .v = heads(sizes[1], sizes[3])};
      if (masked) {
        const Array mask = random({sizes[0], sizes[1]}, dtype);
        fill(mask.select(0, 3), -inf);
        fill(mask.narrow(1, 2, 20, 3), -inf);
        in.mask = mask.expand({2, 2, sizes[0], sizes[1]});
      }
      const Array dout = heads(sizes[0], sizes[3]);
      const Array out = heads(sizes[0], sizes[3]);
      const Array logsumexp = blank({2, 2, sizes[0]}, compute_type(dtype));
      const op::Attention forward{.rule = rule, .in = in, .out = out, .logsumexp = logsumexp};
      const op::AttentionGrad grad{.rule = rule,
                                   .dout = dout,
                                   .in = in,
                                   .out = out,
                                   .logsumexp = logsumexp,
                                   .dq = heads(sizes[0], sizes[2]),
                                   .dk = heads(sizes[1], sizes[2]),
                                   .dv = heads(sizes[1], sizes[3])};
      launch(forward);
      launch(grad);

      const AttentionReference expected(rule, in, doubles_of(dout));
      REQUIRE_NEAR(out, expected.out, tolerance_of(dtype));
      REQUIRE_NEAR(grad.dq, expected.dq, tolerance_of(dtype));
      REQUIRE_NEAR(grad.dk, expected.dk, tolerance_of(dtype));
      REQUIRE_NEAR(grad.dv, expected.dv, tolerance_of(dtype));
    }
  }
}

TEST_CASE_METHOD(KernelTest, "Attention's gradients are right however threads divide a group of heads") {
  const op::AttentionRule rule{.scale = 0.3, .causal = true};
  const Shape queries{2, 3, 150, 19};
  const Shape keys{2, 1, 150, 19};
  const op::AttentionInputs in{
      .q = random(queries, DType::f32), .k = random(keys, DType::f32), .v = random(keys, DType::f32)};
  const Array dout = random(queries, DType::f32);
  const AttentionReference expected(rule, {.q = in.q, .k = in.k.expand(queries), .v = in.v.expand(queries)},
                                    doubles_of(dout));
  const auto over_heads = [&](const Doubles& grads) {
    return doubles_of(sum_to(array_of(grads, queries, DType::f64), keys, DType::f64));
  };
  for (const int threads : {1, 2, 3, 4, 7}) {
    CAPTURE(threads);
    const ScopedValue<int> team(context().threads, threads);
    const op::AttentionGrad grad{.rule = rule,
                                 .dout = dout,
                                 .in = in,
                                 .out = blank(queries, DType::f32),
                                 .logsumexp = blank({2, 3, 150}, DType::f32),
                                 .dq = blank(queries, DType::f32),
                                 .dk = blank(keys, DType::f32),
                                 .dv = blank(keys, DType::f32)};
    launch(op::Attention{.rule = rule, .in = in, .out = Array(grad.out), .logsumexp = Array(grad.logsumexp)});
    launch(grad);
    REQUIRE_NEAR(grad.out, expected.out, tolerance_of(DType::f32));
    REQUIRE_NEAR(grad.dq, expected.dq, tolerance_of(DType::f32));
    REQUIRE_NEAR(grad.dk, over_heads(expected.dk), tolerance_of(DType::f32));
    REQUIRE_NEAR(grad.dv, over_heads(expected.dv), tolerance_of(DType::f32));
  }
}

}  // namespace
}  // namespace tessera::test::kernels_products_test
