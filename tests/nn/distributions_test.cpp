#include "nn/distributions.h"

#include <cmath>
#include <numbers>

#include "autograd/graph.h"
#include "autograd/ops.h"
#include "tests/support/tensors.h"

namespace distributions_test {

using namespace tessera;
using namespace tessera::nn::distributions;

namespace {

constexpr int64_t draws = 20000;
/// Over four standard errors of the means and variances below.
constexpr test::Tolerance sampling_error{.rtol = 0.04, .atol = 0.01};

Tensor values(std::initializer_list<double> list) { return tensor(list, {DType::f64, test::device()}); }

}  // namespace

TEST_CASE("distributions: draws have the right moments", "[device]") {
  const Tensor normal = Normal(values({1, -2}), values({0.5})).sample({draws});
  test::require_close(cat({normal.mean(0), normal.var(0)}), {1, -2, 0.25, 0.25}, sampling_error);
  const Tensor gumbel = Gumbel(values({1}), values({0.5})).sample({draws});
  test::require_close(cat({gumbel.mean(0), gumbel.var(0)}),
                      {1 + std::numbers::egamma / 2, std::numbers::pi * std::numbers::pi / 24}, sampling_error);
  // The variance is a b / ((a + b)^2 (a + b + 1)).
  const Tensor beta = Beta(values({1.5, 0.1, 20}), values({1, 0.3, 5})).sample({draws});
  test::require_close(beta.mean(0), {0.6, 0.25, 0.8}, sampling_error);
  test::require_close(beta.var(0), {1.5 / 21.875, 0.03 / 0.224, 100.0 / 16250}, {.rtol = 0.05});

  const Tensor probs = values({0.2, 0, 0.8});
  test::require_close(Bernoulli({.probs = probs}).sample({draws}).mean(0), probs, sampling_error);
  const Tensor chosen = Categorical({.logits = stack({probs, probs.roll(1)}).log() + 3}).sample({draws / 2, 2});
  REQUIRE(chosen.shape() == Shape{draws / 2, 2, 2});
  test::require_close(one_hot(chosen, 3).to(DType::f64).mean({0, 1}), {0.2, 0, 0.8, 0.8, 0.2, 0}, sampling_error);

  // At any temperature, a relaxed draw rounds to an exact one. The temperature scales its logit, a logistic variable.
  const Tensor relaxed = RelaxedBernoulli(2, {.probs = probs}).sample({draws});
  test::require_close(relaxed.round().mean(0), probs, sampling_error);
  test::require_close((relaxed.log() - (-relaxed).log1p()).var(0)[0], {std::numbers::pi * std::numbers::pi / 12},
                      sampling_error);
  const Tensor soft = RelaxedOneHotCategorical(2, {.probs = probs}).sample({draws});
  test::require_close(one_hot(soft.argmax(1), 3).to(DType::f64).mean(0), probs, sampling_error);
  test::require_close(soft.sum(1), ones({draws}));
}

TEST_CASE("distributions: scores follow their formulas", "[device]") {
  const double root = std::sqrt(2 * std::numbers::pi);
  const Normal normal(values({1}), values({2}));
  test::require_close(normal.log_prob(values({1, 5})).exp(), {1 / (2 * root), std::exp(-2) / (2 * root)});
  test::require_close(normal.entropy(), {std::log(2 * root) + 0.5});
  test::require_close(Gumbel(values({1}), values({2})).log_prob(values({3})).exp(), {std::exp(-1 - std::exp(-1)) / 2});

  const double entropy = -0.25 * std::log(0.25) - 0.75 * std::log(0.75);
  for (const Bernoulli& coin : {Bernoulli({.probs = values({0.25})}), Bernoulli({.logits = values({-std::log(3)})})}) {
    test::require_close(coin.log_prob(values({1, 0})).exp(), {0.25, 0.75});
    test::require_close(coin.entropy(), {entropy});
  }
  const Tensor weights = values({1, 0, 3});
  for (const Categorical& die : {Categorical({.probs = weights}), Categorical({.logits = weights.log()})}) {
    test::require_close(die.log_prob(values({2, 0, 1, 2})).exp(), {0.75, 0.25, 0, 0.75});
    test::require_close(die.entropy(), {entropy});
  }
}

TEST_CASE("distributions: rsample has a gradient, and a graph draws afresh", "[device]") {
  const Tensor loc = values({1, 2}).requires_grad_();
  const Tensor scale = values({3}).requires_grad_();
  const Tensor drawn = Normal(loc, scale).rsample({4});
  drawn.sum().backward();
  test::require_close(loc.grad(), {4, 4});
  test::require_close(scale.grad(), ((drawn - loc) / 3).sum().view({1}));
  CHECK_FALSE(Normal(loc, scale).sample().requires_grad());
  CHECK_FALSE(Bernoulli({.logits = loc}).sample().requires_grad());

  const auto draw = [](const Tensor& x) {
    const Tensor chosen = Categorical({.probs = x}).sample({20, 1});
    return Beta(x, x).sample({20}) + Bernoulli({.probs = x}).sample({20}) + chosen;
  };
  auto step = graph(draw);
  const Tensor x = values({0.3, 0.7});
  for (int call = 0; call < 3; ++call) step(x);
  manual_seed(5);
  const Tensor replayed = step(x).clone();
  manual_seed(5);
  test::require_close(replayed, draw(x));
  CHECK(step.stats().replays == 2);

  REQUIRE_ERROR(Bernoulli({.probs = x, .logits = x}), "Bernoulli: ", "exactly one");
  REQUIRE_ERROR(Categorical({.logits = x[0]}), "Categorical: ", "[]");
  REQUIRE_ERROR(Normal(x, values({1, 2, 3})), "Normal: ", "[2] and [3]");
}

}  // namespace distributions_test
