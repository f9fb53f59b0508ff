#include <cmath>
#include <numbers>

#include "autograd/ops.h"
#include "tests/support/tensors.h"
#include "tests/support/test.h"

// Corners in which PyTorch's answer is easy to miss.
namespace edge_values_test {

using namespace tessera;

namespace {

constexpr double nan = NAN;
constexpr double inf = HUGE_VAL;

Tensor values(const std::vector<double>& list, DType dtype = DType::f32) {
  return from_vector(list).to(test::device(), dtype);
}

template <class Function>
Tensor gradient_at(const std::vector<double>& list, const Function& function) {
  const Tensor x = values(list).requires_grad_();
  function(x).backward();
  return x.grad();
}

}  // namespace

TEST_CASE("clamp passes a NaN bound on, and refuses one that an integer dtype cannot hold", "[device]") {
  test::require_close(clamp(values({1}), nan), {nan});
  test::require_close(clamp(values({1}), 0, nan), {nan});
  test::require_close(values({1}).clamp_(nan, 2), {nan});
  const Tensor bytes = values({5}, DType::u8);
  REQUIRE_ERROR(clamp(bytes, 300), "clamp", "u8", "300");
  REQUIRE_ERROR(bytes.clamp_({}, -1), "clamp_", "u8", "-1");
  test::require_close(clamp(bytes, -1, 300), {5});
  test::require_close(clamp(bytes, 300.5), {300.5});
}

TEST_CASE("clamp passes the gradient at its bounds", "[device]") {
  test::require_close(gradient_at({-1, 0, 1, 2}, [](const Tensor& x) { return clamp(x, 0, 1).sum(); }), {0, 1, 1, 0});
}

TEST_CASE("clamp between tensors has PyTorch's gradients at equal bounds and at NaN", "[device]") {
  const Tensor x = values({0, 1, 2, nan, 1, 2, nan}).requires_grad_();
  const Tensor low = values({1, 1, 1, 0, nan, nan, 2}).requires_grad_();
  const Tensor high = values({1, 1, 1, 1, 2, 0, 1}).requires_grad_();
  const Tensor y = clamp(x, low, high);
  y.sum().backward();
  test::require_close(y, {1, 1, 1, nan, nan, nan, nan});
  test::require_close(x.grad(), {0, 1, 0, 1, 1, 0, 1});
  test::require_close(low.grad(), {1, 0, 0, 0, 0, 0, 0});
  test::require_close(high.grad(), {0, 0, 1, 0, 0, 0, 1});
}

TEST_CASE("add_ and sub_ round a 16-bit result once, with a gradient or without", "[device]") {
  for (const bool tracked : {false, true}) {
    const Tensor x = values({-8.5}, DType::bf16).requires_grad_(tracked);
    for (const Tensor& other : {values({2.625}, DType::bf16), values({2.625}, DType::bf16)[0]}) {
      CHECK(x.clone().add_(other, 3.125).item<double>() == -0.296875);
      CHECK(x.clone().sub_(other, -3.125).item<double>() == -0.296875);
    }
  }
}

TEST_CASE("the gradients of extremes and of logsumexp stay finite for the finite elements", "[device]") {
  test::require_close(gradient_at({1, nan}, [](const Tensor& x) { return x.max(); }), {0, 1});
  test::require_close(gradient_at({nan, 1, nan}, [](const Tensor& x) { return x.min(); }), {0.5, 0, 0.5});
  test::require_close(gradient_at({100, inf}, [](const Tensor& x) { return x.logsumexp(); }), {0, nan});
  test::require_close(values({100, inf, -inf, -inf}).view({2, 2}).logsumexp(1), {inf, -inf});
}

TEST_CASE("an infinite logit on the wrong side has an infinite loss", "[device]") {
  test::require_close(binary_cross_entropy_with_logits(values({inf}), values({0})), {inf});
  test::require_close(binary_cross_entropy_with_logits(values({-inf}), values({1})), {inf});
}

TEST_CASE("empty lists, empty vectors and lower ranks are taken as PyTorch takes them", "[device]") {
  const Tensor x = values({1, 2, 3, 4}).view({2, 2});
  test::require_close(x.flip({}), x);
  test::require_close(cat({values({}), x, values({})}, 1), x);
  CHECK(cat({x, values({}, DType::f64)}).dtype() == DType::f64);
  test::require_close(linear(x, values({10, 1})), values({12, 34}));
  test::require_close(linear(x, values({10, 1}), values({0.5})[0]), values({12.5, 34.5}));
  CHECK(batch_norm(values({}), {}, {}, {}, {}, true).shape() == Shape{0});
  test::require_close(values({1, 1}, DType::i32).logsumexp(), {1 + std::numbers::ln2});
  CHECK(sign(x > 2).to_vector<bool>() == std::vector{false, false, true, true});
}

TEST_CASE("fill_ takes an expanded tensor", "[device]") {
  const Tensor leaf = values({1, 2, 3}).requires_grad_();
  const Tensor base = leaf.clone();
  test::require_close(base.narrow(0, 0, 2).expand({2, 2, 2}).fill_(7), std::vector<double>(8, 7));
  test::require_close(base, {7, 7, 3});
  base.sum().backward();
  test::require_close(leaf.grad(), {0, 0, 1});
}

TEST_CASE("a NaN among the candidates of isin hides no other", "[device]") {
  const Tensor x = values({1, 2, inf, nan});
  CHECK(isin(x, values({nan, 1})).to_vector<bool>() == std::vector{true, false, false, false});
  CHECK(isin(x, values({nan, inf, nan, 2, nan})).to_vector<bool>() == std::vector{false, true, true, false});
}

TEST_CASE("the NaNs share the gradient of a median that is NaN", "[device]") {
  test::require_close(gradient_at({1, nan, 3, nan}, [](const Tensor& x) { return x.median(); }), {0, 0.5, 0, 0.5});
}

}  // namespace edge_values_test
