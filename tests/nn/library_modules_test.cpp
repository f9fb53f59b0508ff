#include <cmath>
#include <numbers>

#include "autograd/ops.h"
#include "nn/local_norm.h"
#include "nn/loss.h"
#include "nn/nonlinearity.h"
#include "tests/support/tensors.h"
#include "tests/support/test.h"

namespace library_modules_test {

using namespace tessera;

TEST_CASE("InstanceNorm has PyTorch's state, and uses its running statistics in evaluation", "[device]") {
  CHECK(nn::InstanceNorm2d(3).state_dict().empty());
  nn::InstanceNorm1d norm(1, {.eps = 0, .momentum = 0.5, .affine = true, .track_running_stats = true});
  norm.to(test::device());
  for (const char* name : {"weight", "bias", "running_mean", "running_var", "num_batches_tracked"}) {
    CHECK(norm.state_dict().contains(name));
  }
  // The means are 2 and 6, and the unbiased variances 2 and 8.
  const Tensor x = tensor({1.0, 3.0, 4.0, 8.0}, {.device = test::device()}).view({2, 1, 2});
  test::require_close(norm(x), {-1, 1, -1, 1});
  test::require_close(norm.running_mean, {2});
  test::require_close(norm.running_var, {3});
  norm.eval();
  test::require_close(norm(x[0]), {-std::numbers::inv_sqrt3, std::numbers::inv_sqrt3});
  REQUIRE_ERROR(norm(x.unsqueeze(0)), "InstanceNorm1d", "[1, 2, 1, 2]");
}

TEST_CASE("PReLU learns its slopes, and the other modules pass their settings on") {
  const Tensor x = tensor({{-2.0, 3.0}});
  nn::PReLU prelu(2);
  test::require_close(prelu(x), {-0.5, 3});
  prelu(x).sum().backward();
  test::require_close(prelu.weight.grad(), {-2, 0});

  test::require_close(nn::Hardtanh(-0.5, 2)(x), {-0.5, 2});
  test::require_close(nn::Softsign()(x), {-2.0 / 3, 0.75});
  test::require_close(nn::CELU(2)(x), {2 * std::expm1(-1), 3});
  test::require_close(nn::SELU()(x), {-1.5201665, 3.1521030});
  test::require_close(nn::Mish()(x), {-0.2525015, 2.9865350});
  test::require_close(nn::LocalResponseNorm(2, {.alpha = 2, .beta = 1})(x.unsqueeze(2)), {-2.0 / 5, 3.0 / 14});
}

TEST_CASE("the margin and likelihood modules pass their options on") {
  const Tensor a = tensor({{3.0, 4.0}});
  const Tensor b = tensor({{3.0, 0.0}});
  test::require_close(nn::BCELoss({.weight = tensor({2.0})})(tensor({0.25}), tensor({1.0})), {std::log(16)});
  test::require_close(nn::MarginRankingLoss({.margin = 5})(a, b, ones({1, 2})), {3});
  test::require_close(nn::CosineEmbeddingLoss({.margin = 0.5})(a, b, tensor({-1.0})), {0.1});
  test::require_close(nn::TripletMarginLoss({.margin = 2, .eps = 0})(a, b, zeros({1, 2})), {1});
}

}  // namespace library_modules_test
