#include <algorithm>
#include <numeric>

#include "tests/core/kernels_support.h"

namespace tessera::test::kernels_rows_test {
namespace {

using namespace detail;

/// Normalisation and its gradient. Element i is normalised within `group_of(i)` and scaled by weight i % weights.
struct NormReference {
  static constexpr double eps = 1e-5;
  Doubles mean;
  Doubles variance;
  Doubles y;
  Doubles dx;
  Doubles dweight;
  Doubles dbias;

  NormReference(const Doubles& x, const Doubles& weight, const Doubles& bias, const Doubles& dy, size_t groups,
                const std::function<size_t(size_t)>& group_of)
      : mean(groups), variance(groups), y(x.size()), dx(x.size()), dweight(weight.size()), dbias(weight.size()) {
    const double count = static_cast<double>(x.size()) / static_cast<double>(groups);
    const auto rstd = [&](size_t i) { return 1 / std::sqrt(variance[group_of(i)] + eps); };
    const auto normalised = [&](size_t i) { return (x[i] - mean[group_of(i)]) * rstd(i); };
    for (size_t i = 0; i < x.size(); ++i) mean[group_of(i)] += x[i];
    for (double& sum : mean) sum /= count;
    for (size_t i = 0; i < x.size(); ++i) variance[group_of(i)] += std::pow(x[i] - mean[group_of(i)], 2) / count;
    Doubles offsets(groups);
    Doubles slopes(groups);
    for (size_t i = 0; i < x.size(); ++i) {
      const size_t c = i % weight.size();
      const double value = normalised(i);
      y[i] = value * weight[c] + bias[c];
      dweight[c] += dy[i] * value;
      dbias[c] += dy[i];
      offsets[group_of(i)] += dy[i] * weight[c] / count;
      slopes[group_of(i)] += dy[i] * weight[c] * value / count;
    }
    for (size_t i = 0; i < x.size(); ++i) {
      dx[i] =
          (dy[i] * weight[i % weight.size()] - offsets[group_of(i)] - normalised(i) * slopes[group_of(i)]) * rstd(i);
    }
  }
};

Array as_images(const Array& pixels) { return pixels.permute({0, 3, 1, 2}); }

TEST_CASE_METHOD(KernelTest, "BatchNorm matches the definition over many pixels", "[device]") {
  const DType dtype = GENERATE(DType::f64, DType::f32, DType::bf16);
  const Shape shape = GENERATE(Shape{9, 13, 12, 37}, Shape{5, 61, 59, 3});
  CAPTURE(dtype, shape);
  const int64_t channels = shape.back();
  const auto per_channel = [&] { return random({channels}, compute_type(dtype), 0.5, 1.5); };
  const Array x = random(shape, dtype, 2, 4);
  const Array dy = random(shape, dtype);
  const auto [weight, bias, mean, rstd, running_mean, running_var, dweight, dbias] =
      std::array{per_channel(), per_channel(), per_channel(), per_channel(),
                 per_channel(), per_channel(), per_channel(), per_channel()};
  const NormReference expected(doubles_of(x), doubles_of(weight), doubles_of(bias), doubles_of(dy), channels,
                               [&](size_t i) { return i % channels; });
  const double pixels = static_cast<double>(x.numel()) / static_cast<double>(channels);
  Doubles moved_mean = doubles_of(running_mean);
  Doubles moved_var = doubles_of(running_var);
  for (int64_t c = 0; c < channels; ++c) {
    moved_mean[c] = 0.9 * moved_mean[c] + 0.1 * expected.mean[c];
    moved_var[c] = 0.9 * moved_var[c] + 0.1 * expected.variance[c] * pixels / (pixels - 1);
  }

  const Array y = blank(shape, dtype);
  const Array dx = blank(shape, dtype);
  launch(op::BatchNorm{.x = as_images(x),
                       .weight = weight,
                       .bias = bias,
                       .y = as_images(y),
                       .mean = mean,
                       .rstd = rstd,
                       .running_mean = running_mean,
                       .running_var = running_var});
  launch(op::BatchNormGrad{.dy = as_images(dy),
                           .x = as_images(x),
                           .weight = weight,
                           .mean = mean,
                           .rstd = rstd,
                           .dx = as_images(dx),
                           .dweight = dweight,
                           .dbias = dbias});
  const double wide_tolerance = tolerance_of(mean.dtype());
  REQUIRE_NEAR(y, expected.y, tolerance_of(dtype));
  REQUIRE_NEAR(dx, expected.dx, tolerance_of(dtype));
  REQUIRE_NEAR(running_mean, moved_mean, wide_tolerance);
  REQUIRE_NEAR(running_var, moved_var, wide_tolerance);
  REQUIRE_NEAR(dweight, expected.dweight, wide_tolerance);
  REQUIRE_NEAR(dbias, expected.dbias, wide_tolerance);

  const Array evaluated = blank(shape, dtype);
  launch(op::BatchNorm{.training = false,
                       .x = as_images(x),
                       .weight = weight,
                       .bias = bias,
                       .fixed_mean = mean,
                       .fixed_var = array_of(expected.variance, {channels}, mean.dtype()),
                       .y = as_images(evaluated)});
  REQUIRE_NEAR(evaluated, expected.y, tolerance_of(dtype));
}

TEST_CASE_METHOD(KernelTest, "LayerNorm matches the definition on long and short rows", "[device]") {
  const DType dtype = GENERATE(DType::f64, DType::f32, DType::f16);
  const Shape shape = GENERATE(Shape{25, 2075}, Shape{210, 256}, Shape{7001, 7});
  CAPTURE(dtype, shape);
  const DType wide = compute_type(dtype);
  const Array x = random(shape, dtype, 2, 4);
  const Array dy = random(shape, dtype);
  const Array weight = random({shape[1]}, wide);
  const Array bias = random({shape[1]}, wide);
  const NormReference expected(doubles_of(x), doubles_of(weight), doubles_of(bias), doubles_of(dy), shape[0],
                               [&](size_t i) { return i / shape[1]; });

  const auto [y, dx, mean, rstd, dweight, dbias] =
      std::array{blank(shape, dtype),     blank(shape, dtype),     blank({shape[0]}, wide),
                 blank({shape[0]}, wide), blank({shape[1]}, wide), blank({shape[1]}, wide)};
  launch(op::LayerNorm{.x = x, .weight = weight, .bias = bias, .y = y, .mean = mean, .rstd = rstd});
  launch(op::LayerNormGrad{
      .dy = dy, .x = x, .weight = weight, .mean = mean, .rstd = rstd, .dx = dx, .dweight = dweight, .dbias = dbias});
  REQUIRE_NEAR(y, expected.y, tolerance_of(dtype));
  REQUIRE_NEAR(dx, expected.dx, tolerance_of(dtype));
  REQUIRE_NEAR(dweight, expected.dweight, tolerance_of(wide));
  REQUIRE_NEAR(dbias, expected.dbias, tolerance_of(wide));
}

TEST_CASE_METHOD(KernelTest, "A large mean does not cancel the variance", "[device]") {
  constexpr int64_t count = 100'000;
  Doubles values(count, 10'001);
  for (int64_t i = 0; i < count; i += 2) values[i] = 9'999;
  const Array x = array_of(values, {1, count}, DType::f32);
  const Array y = blank(x.shape(), DType::f32);
  const Array mean = blank({1}, DType::f32);
  const Array rstd = blank({1}, DType::f32);
  launch(op::LayerNorm{.eps = 3, .x = x, .y = y, .mean = mean, .rstd = rstd});
  REQUIRE_NEAR(rstd, Doubles{0.5}, 1e-4);
  const Shape images{10, 1, 100, 100};
  launch(op::BatchNorm{.eps = 15, .x = reshape(x, images), .y = reshape(y, images), .mean = mean, .rstd = rstd});
  REQUIRE_NEAR(rstd, Doubles{0.25}, 1e-4);

  // Nor does a first pixel that is far from the mean. One value of 10,000 among zeros has a variance of 999.99.
  fill(x, 0);
  fill(x.narrow(1, 0, 1), 10'000);
  launch(op::BatchNorm{.eps = 600.01, .x = reshape(x, images), .y = reshape(y, images), .mean = mean, .rstd = rstd});
  REQUIRE_NEAR(rstd, Doubles{0.025}, 1e-4);
}

Doubles log_softmax_of(const Array& logits) {
  Doubles values = doubles_of(logits);
  for (auto row = values.begin(); row != values.end(); row += logits.size(1)) {
    const auto end = row + logits.size(1);
    const double total = std::accumulate(row, end, 0.0, [](double sum, double x) { return sum + std::exp(x); });
    std::transform(row, end, row, [&](double x) { return x - std::log(total); });
  }
  return values;
}

TEST_CASE_METHOD(KernelTest, "Softmax matches the definition on long and short rows", "[device]") {
  const DType dtype = GENERATE(DType::f64, DType::f32);
  const Shape shape = GENERATE(Shape{25, 2075}, Shape{5001, 10});
  const bool log = GENERATE(false, true);
  CAPTURE(dtype, shape, log);
  // exp overflows f32 unless the maximum is subtracted.
  const Array x = random(shape, dtype, 95, 105);
  fill(x.select(1, 3), -inf);
  const Array dy = random(shape, dtype);
  const Doubles slopes = doubles_of(dy);
  const Doubles logs = log_softmax_of(x);
  Doubles values(logs.size());
  Doubles grads(logs.size());
  Doubles totals(shape[0]);
  for (size_t i = 0; i < logs.size(); ++i) {
    values[i] = log ? logs[i] : std::exp(logs[i]);
    totals[i / shape[1]] += log ? slopes[i] : slopes[i] * values[i];
  }
  for (size_t i = 0; i < logs.size(); ++i)
    grads[i] = slopes[i] * (log ? 1 : values[i]) - std::exp(logs[i]) * totals[i / shape[1]];

  const Array y = blank(shape, dtype);
  const Array dx = blank(shape, dtype);
  launch(op::Softmax{.log = log, .x = x, .y = y});
  launch(op::SoftmaxGrad{.log = log, .dy = dy, .y = y, .dx = dx});
  REQUIRE_NEAR(y, values, tolerance_of(dtype));
  REQUIRE_NEAR(dx, grads, tolerance_of(dtype));
}

TEST_CASE_METHOD(KernelTest, "CrossEntropy matches the definition with many rows or classes", "[device]") {
  const DType dtype = GENERATE(DType::f64, DType::f32, DType::bf16);
  const Shape shape = GENERATE(Shape{25, 2075}, Shape{5001, 10});
  CAPTURE(dtype, shape);
  const op::CrossEntropyRule rule{.ignore_index = 2, .label_smoothing = 0.25};
  const auto classes = static_cast<double>(shape[1]);
  const Array logits = random(shape, dtype, -5, 5);
  const Array labels = random({shape[0]}, DType::i64, 0, classes);
  const Doubles targets = doubles_of(labels);
  const auto counted = static_cast<double>(shape[0] - std::count(targets.begin(), targets.end(), 2));
  const Doubles logs = log_softmax_of(logits);
  double total = 0;
  Doubles grads(logs.size());
  for (size_t i = 0; i < logs.size(); ++i) {
    const double label = targets[i / shape[1]];
    if (label == 2) continue;
    const double target = 0.25 / classes + (label == static_cast<double>(i % shape[1]) ? 0.75 : 0);
    total -= target * logs[i];
    grads[i] = 3 * (std::exp(logs[i]) - target) / counted;
  }

  const DType wide = compute_type(dtype);
  const auto [loss, logsumexp, count, dlogits] =
      std::array{blank({}, wide), blank({shape[0], 2}, wide), blank({}, wide), blank(shape, dtype)};
  launch(op::CrossEntropy{
      .rule = rule, .logits = logits, .labels = labels, .loss = loss, .logsumexp = logsumexp, .count = count});
  REQUIRE_NEAR(loss, Doubles{total / counted}, tolerance_of(wide));
  // A graph writes the gradient over the logits.
  for (const Array& out : {dlogits, logits}) {
    launch(op::CrossEntropyGrad{.rule = rule,
                                .dloss = full_array({}, 3, wide, device()),
                                .logits = logits,
                                .labels = labels,
                                .logsumexp = logsumexp,
                                .count = count,
                                .dlogits = out});
    REQUIRE_NEAR(out, grads, tolerance_of(dtype));
  }
}

TEST_CASE_METHOD(KernelTest, "Pooling matches the definition, with ties", "[device]") {
  using Kind = op::PoolGeometry::Kind;
  const Kind kind = GENERATE(Kind::max, Kind::average);
  const int64_t channels = GENERATE(6, 37);
  // Side, kernel, stride, padding: windows that tile the image, leave a rim, overlap, and leave gaps.
  const Shape sizes = GENERATE(Shape{22, 2, 2, 0}, Shape{23, 2, 2, 0}, Shape{23, 3, 2, 1}, Shape{22, 2, 3, 0});
  CAPTURE(kind, channels, sizes);
  const auto [side, kernel, stride, padding] = std::array{sizes[0], sizes[1], sizes[2], sizes[3]};
  const int64_t pooled = (side + 2 * padding - kernel) / stride + 1;
  const Array x = channels_last(random({5, channels, side, side}, DType::i32, -4, 4), DType::f32);
  const Array dy = channels_last(random({5, channels, pooled, pooled}, DType::f32));
  const Doubles inputs = doubles_of(x);
  const Doubles slopes = doubles_of(dy);
  Doubles values(slopes.size());
  Doubles grads(inputs.size());
  for (int64_t out = 0; out < std::ssize(values); ++out) {
    std::vector<int64_t> window;
    for (int64_t tap = 0; tap < kernel * kernel; ++tap) {
      const int64_t i = out / pooled % pooled * stride - padding + tap / kernel;
      const int64_t j = out % pooled * stride - padding + tap % kernel;
      if (i >= 0 && i < side && j >= 0 && j < side) window.push_back((out / (pooled * pooled) * side + i) * side + j);
    }
    if (kind == Kind::max)
      window = {*std::max_element(window.begin(), window.end(), [&](auto a, auto b) { return inputs[a] < inputs[b]; })};
    const double share = kind == Kind::max ? 1 : 1.0 / static_cast<double>(kernel * kernel);
    for (const int64_t i : window) {
      values[out] += share * inputs[i];
      grads[i] += share * slopes[out];
    }
  }

  const op::PoolGeometry pool{.kind = kind, .kernel = kernel, .stride = stride, .padding = padding};
  const Array y = channels_last(blank(dy.shape(), DType::f32));
  const Array dx = channels_last(blank(x.shape(), DType::f32));
  launch(op::Pool2d{.geometry = pool, .x = x, .y = y});
  launch(op::Pool2dGrad{.geometry = pool, .dy = dy, .x = x, .y = y, .dx = dx});
  REQUIRE_NEAR(y, values, tolerance_of(DType::f32));
  REQUIRE_NEAR(dx, grads, tolerance_of(DType::f32));
}

}  // namespace
}  // namespace tessera::test::kernels_rows_test
