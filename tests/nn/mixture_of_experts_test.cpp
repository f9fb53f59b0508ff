#include "nn/mixture_of_experts.h"

#include <algorithm>

#include "autograd/engine/backward.h"
#include "autograd/engine/deferred_gradients.h"
#include "autograd/grad.h"
#include "autograd/gradcheck.h"
#include "autograd/graph.h"
#include "autograd/modes.h"
#include "autograd/ops.h"
#include "core/dispatch/fallbacks.h"
#include "core/dispatch/work_counter.h"
#include "nn/containers.h"
#include "nn/linear.h"
#include "optim/adam.h"
#include "tests/support/tensors.h"
#include "tests/support/test.h"

namespace mixture_of_experts_test {

using namespace tessera;
using nn::MixtureOfExperts;

namespace {

constexpr test::Tolerance f64_rounding{.rtol = 1e-10, .atol = 1e-12};

std::shared_ptr<MixtureOfExperts> f64_layer(const nn::MixtureOfExpertsOptions& options = {}) {
  auto layer = std::make_shared<MixtureOfExperts>(4, 3, 5, options);
  layer->to(DType::f64);
  layer->to(test::device());
  return layer;
}

Tensor f64_input(const Shape& shape) { return randn(shape, {.dtype = DType::f64, .device = test::device()}); }

/// Runs every expert on every token, and weights those that were not chosen by zero.
Tensor dense_form(const MixtureOfExperts& layer, const Tensor& x) {
  const Tensor probabilities = softmax(linear(x, layer.router_weight), -1);
  const Tensor least = probabilities.topk(layer.options().top_k).values.amin(-1, true);
  Tensor weights = where(probabilities >= least, probabilities, 0);
  if (layer.options().norm_topk_prob) weights = weights / weights.sum(-1, true);
  Tensor sum = zeros_like(x);
  for (int64_t expert = 0; expert < layer.experts.size(); ++expert) {
    const auto [gate, up, down] = layer.experts.weights(expert);
    sum = sum + linear(silu(linear(x, gate)) * linear(x, up), down) * weights.narrow(-1, expert, 1);
  }
  return sum;
}

Tensor gradients_of(const std::vector<Tensor>& leaves) {
  std::vector<Tensor> grads;
  for (const Tensor& leaf : leaves) {
    grads.push_back(leaf.grad().flatten().clone());
    leaf.set_grad({});
  }
  return cat(grads);
}

}  // namespace

TEST_CASE("MixtureOfExperts equals its dense form, also where experts get no token", "[device]") {
  const auto layer = f64_layer({.top_k = GENERATE(1, 2, 5), .norm_topk_prob = GENERATE(false, true)});
  const Shape shape = GENERATE(Shape{3, 7, 4}, Shape{4}, Shape{0, 2, 4});
  layer->set_recompute(GENERATE(false, true));
  const Tensor x = f64_input(shape).requires_grad_();
  std::vector<Tensor> leaves = layer->parameters();
  leaves.push_back(x);
  const Tensor seed = f64_input(shape);

  test::require_close((*layer)(x), dense_form(*layer, x), f64_rounding);
  for (int pass = 0; pass < 2; ++pass) (*layer)(x).backward(seed);
  const Tensor twice = gradients_of(leaves);
  dense_form(*layer, x).backward(seed);
  test::require_close(twice, 2 * gradients_of(leaves), f64_rounding);
}

TEST_CASE("MixtureOfExperts and its balance loss have first and second derivatives") {
  const auto layer = f64_layer();
  const Tensor mask = tensor({true, false, true});
  const auto function = [&](const std::vector<Tensor>& inputs) {
    const nn::BalanceLoss balance(*layer, mask);
    const Tensor y = (*layer)(inputs[0]);
    return y * balance.value();
  };
  const Tensor x = f64_input({3, 4}).requires_grad_();
  gradcheck(function, {x});
  gradgradcheck(function, {x});

  std::vector<Tensor> leaves = layer->parameters();
  const auto penalty_gradients = [&](const Tensor& y) {
    Tensor penalty = zeros({}, y.options());
    for (const Tensor& slope : grad({y.square().sum()}, leaves, {.create_graph = true})) {
      penalty = penalty + slope.square().sum();
    }
    std::vector<Tensor> grads = grad({penalty}, leaves, {.allow_unused = true});
    for (size_t index = 0; index < grads.size(); ++index) {
      grads[index] = (grads[index].defined() ? grads[index] : zeros_like(leaves[index])).flatten();
    }
    return cat(grads);
  };
  test::require_close(penalty_gradients((*layer)(x)), penalty_gradients(dense_form(*layer, x)), f64_rounding);
}

TEST_CASE("BalanceLoss pools layers and leaves padding out", "[device]") {
  nn::ModuleList<MixtureOfExperts> layers;
  for (int count = 0; count < 2; ++count)
    layers.append<MixtureOfExperts>(2, 1, 2, nn::MixtureOfExpertsOptions{.top_k = 1});
  for (int index = 0; index < 2; ++index) {
    const NoGradGuard no_grad;
    layers[index].router_weight.copy_(eye(2));
  }
  layers.to(test::device());
  const nn::BalanceLoss balance(layers, tensor({true, true, false}));
  layers[0](log(tensor({{0.9, 0.1}, {0.7, 0.3}, {0.01, 0.99}})).to(test::device()));
  layers[1](log(tensor({{0.6, 0.4}, {0.2, 0.8}, {0.01, 0.99}})).to(test::device()));
  test::require_close(balance.value(), {2 * (0.75 * 0.6 + 0.25 * 0.4)});
}

TEST_CASE("BalanceLoss does not count a recomputation", "[device]") {
  const auto first = f64_layer();
  first->set_recompute(true);
  nn::Sequential model;
  model.push_back(first);
  model.push_back(f64_layer());
  const nn::BalanceLoss balance(model);
  const Tensor output = model(f64_input({6, 4}));
  const Tensor before = balance.value();
  (output.sum() + before).backward();
  test::require_close(balance.value(), before, {.atol = 0});
}

TEST_CASE("MixtureOfExperts tells apart probabilities that bf16 cannot, and breaks a tie for the first", "[device]") {
  MixtureOfExperts layer(1, 1, 2, {.top_k = 1});
  {
    const NoGradGuard no_grad;
    layer.router_weight.copy_(tensor({{0.0}, {1.0 / 1024}}));
  }
  layer.to(test::device());
  Tensor counts;
  layer.experts.register_forward_pre_hook([&](nn::ModuleBase&, std::vector<Tensor>& inputs) { counts = inputs.at(1); });
  layer.to(DType::bf16);
  layer(tensor({{1.0}, {1.0}, {0.0}}).to(test::device(), DType::bf16));
  CHECK(counts.to_vector<int64_t>() == std::vector<int64_t>{1, 2});
}

TEST_CASE("MixtureOfExperts computes in 16 bits under autocast, with gradients in f32", "[device]") {
  MixtureOfExperts layer(16, 8, 4, {.top_k = 4});
  layer.to(test::device());
  const Tensor x = randn({12, 16}, {.device = test::device()});
  const Tensor expected = dense_form(layer, x);
  expected.square().sum().backward();
  const Tensor expected_gradients = gradients_of(layer.parameters());

  const DType dtype = GENERATE(DType::bf16, DType::f16);
  const AutocastGuard autocast(dtype);
  const Tensor y = layer(x);
  y.to(DType::f32).square().sum().backward();
  CHECK(y.dtype() == dtype);
  CHECK(layer.experts.weights(0).up.grad().dtype() == DType::f32);
  CHECK(test::relative_error(y, expected) < 0.02);
  CHECK(test::relative_error(gradients_of(layer.parameters()), expected_gradients) < 0.03);
}

TEST_CASE("MixtureOfExperts computes only for the routed tokens, also on the meta device") {
  constexpr int64_t tokens = 50;
  constexpr int64_t experts = 16;
  MixtureOfExperts layer(8, 6, experts, {.top_k = 3});
  const Device device = GENERATE(Device::cpu(), Device::meta());
  layer.to(device);
  const Tensor x = randn({tokens, 8}, {.device = device}).requires_grad_();
  const detail::WorkCounter counter;
  layer(x).sum().backward();
  CHECK(counter.total().flops == 3 * 2 * tokens * 8 * (experts + 3 * 3 * 6));
}

TEST_CASE("MixtureOfExperts can leave its weights' gradients for later", "[device]") {
  const auto layer = f64_layer();
  const Tensor x = f64_input({3, 4}).requires_grad_();
  dense_form(*layer, x).sum().backward();
  const Tensor expected = gradients_of(layer->parameters());

  const Tensor loss = (*layer)(x).sum();
  detail::DeferredGradients later;
  detail::run_backward({loss}, {Tensor()}, {.deferred = &later});
  const detail::WorkCounter counter;
  later.complete_oldest();
  CHECK(counter.total().flops == 2 * 3 * 4 * (5 + 2 * 3 * 3));
  test::require_close(gradients_of(layer->parameters()), expected, f64_rounding);
}

TEST_CASE("A graph with a MixtureOfExperts runs eagerly, and says so", "[device]") {
  const auto train = [](bool as_graph) {
    manual_seed(3);
    const auto layer = f64_layer();
    optim::AdamW optimizer(layer->parameters());
    const auto step = [&](const Tensor& x) {
      optimizer.zero_grad();
      Tensor loss = (*layer)(x).square().mean();
      loss.backward();
      optimizer.step();
      return loss;
    };
    auto recorded = graph(step);
    std::vector<Tensor> losses(8);
    for (Tensor& loss : losses) loss = as_graph ? recorded(f64_input({6, 4})) : step(f64_input({6, 4})).detach();
    CHECK(recorded.stats().replays == 0);
    return stack(losses);
  };
  test::require_close(train(true), train(false), {.atol = 0});
  CHECK(std::ranges::count(detail::fallbacks(), "a mixture of experts", &detail::Fallback::problem) == 1);
}

TEST_CASE("MixtureOfExperts and BalanceLoss refuse what does not fit") {
  REQUIRE_ERROR(MixtureOfExperts(4, 3, 2, {.top_k = 3}), "top_k is 3", "2 experts");
  REQUIRE_ERROR(MixtureOfExperts(4, 3, 0), "MixtureOfExperts", "num_experts");
  MixtureOfExperts layer(4, 3, 2);
  REQUIRE_ERROR(layer(zeros({2, 5})), "[2, 5]", "must be 4");
  REQUIRE_ERROR(layer.experts(zeros({3, 4}), tensor({1, 1})), "[3, 4]", "add up");
  REQUIRE_ERROR(layer.experts(zeros({3, 4}), tensor({3})), "i64 [2]");
  REQUIRE_ERROR(layer.experts(zeros({3, 5}), tensor({1, 2})), "[3, 5]");
  REQUIRE_ERROR(layer.experts.run(zeros({3, 4}), {1, 2}, 1), "there are 2");

  REQUIRE_INPUT_ERROR(nn::BalanceLoss(nn::Linear(1, 1)), "no nn::MixtureOfExperts");
  REQUIRE_ERROR(nn::BalanceLoss(layer).value(), "no layer has run");
  nn::ModuleList<MixtureOfExperts> unequal;
  for (const int experts : {2, 3}) unequal.append<MixtureOfExperts>(4, 3, experts);
  REQUIRE_INPUT_ERROR(nn::BalanceLoss(unequal, {}), "'0' has 2 experts and '1' has 3");
  const nn::BalanceLoss balance(layer, tensor({true}));
  REQUIRE_ERROR(layer(zeros({2, 4})), "[1]", "2 tokens");
}

}  // namespace mixture_of_experts_test
