#include <algorithm>
#include <cmath>
#include <numbers>

#include "autograd/gradcheck.h"
#include "autograd/ops.h"
#include "tests/support/tensors.h"

namespace ops_random {

// Random operations share no stream with PyTorch, so their references are their distributions.

using namespace tessera;

namespace {

constexpr int64_t count = 20'001;

/// Requires the fraction of true elements to be within five standard errors of `probability`.
void require_frequency(const Tensor& events, double probability) {
  const double error = std::sqrt(probability * (1 - probability) / static_cast<double>(events.numel()));
  REQUIRE(events.to(DType::f64).mean().item<double>() == Approx(probability).margin(5 * error));
}

TensorOptions on_device(DType dtype) { return {.dtype = dtype, .device = test::device()}; }

}  // namespace

TEST_CASE("rand and randn have their distributions", "[device]") {
  const DType dtype = GENERATE(DType::f64, DType::f32, DType::f16, DType::bf16);
  const bool per_sample = GENERATE(false, true);
  CAPTURE(dtype, per_sample);
  manual_seed(3);
  const Shape shape = {3, count / 3};
  const Tensor uniform = per_sample ? rand_per_sample(shape, on_device(dtype)) : rand(shape, on_device(dtype));
  const Tensor normal = per_sample ? randn_per_sample(shape, on_device(dtype)) : randn(shape, on_device(dtype));
  REQUIRE(uniform.dtype() == dtype);
  REQUIRE(normal.dtype() == dtype);

  CHECK(uniform.min().item<double>() >= 0);
  CHECK(uniform.max().item<double>() < 1);
  for (const double level : {0.125, 0.5, 0.875}) require_frequency(uniform < level, level);
  for (const double level : {-2.5, -1.0, 0.0, 0.5, 2.0}) {
    require_frequency(normal < level, std::erfc(-level / std::numbers::sqrt2) / 2);
  }
  require_frequency(normal[0] * normal[1] > 0, 0.5);
  require_frequency(normal.slice(1, 1) * normal.slice(1, 0, -1) > 0, 0.5);
}

TEST_CASE("randint and randperm have their distributions", "[device]") {
  manual_seed(4);
  const TensorOptions options = {.device = test::device()};
  const Tensor dice = randint(-2, 3, {count}, options);
  REQUIRE(dice.dtype() == DType::i64);
  CHECK(dice.min().item<int64_t>() == -2);
  CHECK(dice.max().item<int64_t>() == 2);
  for (int face = -2; face < 3; ++face) require_frequency(dice == face, 0.2);
  require_frequency(randint(0, int64_t{1} << 40, {count}, options) < (int64_t{1} << 38), 0.25);
  require_frequency(randint(0, 256, {count}, on_device(DType::u8)) >= 192, 0.25);

  const Tensor order = randperm(count, options);
  std::vector<int64_t> sorted = order.to_vector<int64_t>();
  std::sort(sorted.begin(), sorted.end());
  CHECK(sorted == arange(count).to_vector<int64_t>());
  require_frequency(order.slice(0, 1) > order.slice(0, 0, -1), 0.5);
  require_frequency(order.narrow(0, 0, 2000) < count / 4, 0.25);
}

TEST_CASE("random tensors take any shape, and repeat with their generator", "[device]") {
  const Device device = GENERATE(test::device(), Device::meta());
  const TensorOptions options = {.device = device};
  for (const Shape& shape : {Shape{}, Shape{0, 2}, Shape{2, 0}, Shape{3, 1, 5}}) {
    CHECK(rand(shape, options).shape() == shape);
    CHECK(randn(shape, options).shape() == shape);
    CHECK(randint(0, 3, shape, options).shape() == shape);
    CHECK(dropout(ones(shape, options)).shape() == shape);
  }
  CHECK(randperm(0, options).shape() == Shape{0});
  if (device.is_meta()) return;

  Generator first(5);
  Generator second(5);
  const Tensor draw = randn({7}, options, first);
  CHECK(equal(draw, randn({7}, options, second)));
  CHECK_FALSE(equal(draw, randn({7}, options, first)));
}

TEST_CASE("dropout zeroes a share p and rescales the rest, forward and backward", "[device]") {
  const DType dtype = GENERATE(DType::f64, DType::f32, DType::f16, DType::bf16);
  const bool whole_samples = GENERATE(false, true);
  CAPTURE(dtype, whole_samples);
  manual_seed(6);
  const Tensor leaf = full({3, count / 3}, 3, on_device(dtype)).requires_grad_();
  const Tensor y = whole_samples ? drop_path(leaf.t(), 0.75) : dropout(leaf.t(), 0.75);
  REQUIRE(y.dtype() == dtype);
  const Tensor kept = y != 0;
  require_frequency(kept.select(1, 0), 0.25);
  require_frequency(kept.all(1), whole_samples ? 0.25 : 0.25 * 0.25 * 0.25);
  test::require_close(y, kept * 12, {.atol = 0});
  y.sum().backward();
  test::require_close(leaf.grad().t(), kept * 4, {.atol = 0});
}

TEST_CASE("attention drops weights after the softmax", "[device][math]") {
  manual_seed(7);
  const TensorOptions options = on_device(DType::f32);
  const Tensor query = randn({4, 2, 33, 8}, options);
  const Tensor key = randn({4, 2, 16, 8}, options);
  // With the identity for values, the result is the matrix of weights.
  const Tensor value = eye(16, options).expand({4, 2, 16, 16});
  const Tensor weights = softmax(matmul(query, key.transpose(-1, -2)) / std::sqrt(8), -1);
  const Tensor dropped = scaled_dot_product_attention(query, key, value, {.dropout_p = 0.25});
  require_frequency(dropped == 0, 0.25);
  require_frequency((dropped[0] == 0) == (dropped[1] == 0), 0.625);
  test::require_close(dropped, where(dropped == 0, 0, weights / 0.75));
}

TEST_CASE("random operations pass gradcheck", "[device][math]") {
  using Inputs = std::vector<Tensor>;
  manual_seed(8);
  const auto leaf = [](const Shape& shape) { return randn(shape, on_device(DType::f64)).requires_grad_(); };
  CHECK_NOTHROW(gradcheck([](const Inputs& x) { return dropout(x[0].t(), 0.4); }, {leaf({3, 5})}));
  CHECK_NOTHROW(gradcheck([](const Inputs& x) { return drop_path(x[0].t(), 0.4); }, {leaf({3, 7})}));
  for (const bool causal : {false, true}) {
    const auto attend = [=](const Inputs& x) {
      return scaled_dot_product_attention(x[0], x[1], x[2], {.dropout_p = 0.4, .is_causal = causal});
    };
    CHECK_NOTHROW(gradcheck(attend, {leaf({2, 2, 3, 2}), leaf({2, 2, 4, 2}), leaf({2, 2, 4, 3})}));
  }
}

}  // namespace ops_random
