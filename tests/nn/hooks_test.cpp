#include <cmath>
#include <tuple>

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "nn/activation.h"
#include "nn/containers.h"
#include "nn/init.h"
#include "nn/transformer.h"
#include "tests/support/tensors.h"

namespace hooks_test {

using namespace tessera;
using test::require_close;

namespace {

using Events = std::vector<std::string>;

void log_hooks(nn::ModuleBase& module, const std::string& name, Events& events) {
  const auto logger = [&](const char* what) {
    return [&events, entry = what + name](auto&&...) { events.push_back(entry); };
  };
  module.register_forward_pre_hook(logger("> "));
  module.register_forward_hook(logger("< "));
  module.register_backward_pre_hook(logger(">> "));
  module.register_backward_hook(logger("<< "));
}

using Mixed = std::tuple<Tensor, std::string, std::vector<Tensor>>;

struct Mixer : nn::ModuleOf<Mixed(const std::vector<Tensor>&, double, const std::optional<Tensor>&)> {
  Mixed forward(const std::vector<Tensor>& terms, double factor, const std::optional<Tensor>& shift) override {
    return {terms[0] * terms[1] * factor, "label", {terms[0] + shift.value()}};
  }
};

struct Lambda : nn::Module {
  explicit Lambda(std::function<Tensor(const Tensor&)> body) : function(std::move(body)) {}
  Tensor forward(const Tensor& x) override { return function(x); }

  std::function<Tensor(const Tensor&)> function;
};

/// Runs `function` as module "body.1", forward and backward, while looking for anomalies.
void run_watched(const std::function<Tensor(const Tensor&)>& function, bool recomputes = false) {
  nn::Sequential model;
  nn::Sequential& body = model.push_back(std::make_shared<nn::Sequential>(), "body");
  body.append<nn::ReLU>();
  body.append<Lambda>(function);
  body.append<nn::Identity>();
  body.set_recompute(recomputes);
  const DetectAnomalyGuard watching;
  model(tensor({0.0, 1.0}, {.device = test::device(), .requires_grad = true})).sum().backward();
}

}  // namespace

TEST_CASE("module hooks nest, once for each call", "[device]") {
  nn::Sequential model;
  const auto twice = std::make_shared<nn::Linear>(2, 2);
  model.push_back(twice);
  auto& activation = model.append<nn::Tanh>();
  model.push_back(twice);
  model.to(test::device());
  Events events;
  log_hooks(model, "model", events);
  log_hooks(*twice, "fc", events);
  log_hooks(activation, "tanh", events);
  twice->weight.register_post_accumulate_grad_hook([&](const Tensor&) { events.emplace_back("weight"); });

  const Tensor loss = model(ones({1, 2}, {.device = test::device()})).sum();
  REQUIRE(events == Events{"> model", "> fc", "< fc", "> tanh", "< tanh", "> fc", "< fc", "< model"});
  for (const bool retain : {true, false}) {
    events.clear();
    loss.backward({}, retain);
    REQUIRE(events ==
            Events{">> model", ">> fc", "<< fc", ">> tanh", "<< tanh", ">> fc", "weight", "<< fc", "<< model"});
  }
}

TEST_CASE("hooks see and replace the tensors of any signature") {
  Mixer mixer;
  mixer.set_recompute(GENERATE(false, true));
  const HookHandle before = mixer.register_forward_pre_hook([](nn::ModuleBase&, std::vector<Tensor>& inputs) {
    REQUIRE(inputs.size() == 3);
    inputs[2] = inputs[2] * 10;
  });
  mixer.register_forward_hook([](nn::ModuleBase&, const std::vector<Tensor>& inputs, std::vector<Tensor>& outputs) {
    outputs[0] = outputs[0] + inputs[1];
  });
  const Tensor x = full({}, 2.0, {.requires_grad = true});
  const auto call = [&] { return mixer({x, full({}, 3.0)}, 5, full({}, 4.0)); };

  const auto [product, label, sums] = call();
  REQUIRE(product.item<double>() == 2 * 3 * 5 + 3);
  REQUIRE(label == "label");
  REQUIRE(sums.at(0).item<double>() == 2 + 40);
  (product + sums[0]).backward();
  REQUIRE(x.grad().item<double>() == 15 + 1);

  before.remove();
  REQUIRE(std::get<2>(call())[0].item<double>() == 2 + 4);
  mixer.register_forward_pre_hook([](nn::ModuleBase&, std::vector<Tensor>& inputs) { inputs.pop_back(); });
  REQUIRE_ERROR(call(), "2 tensors", "3");
}

TEST_CASE("an around-hook stands in for forward, between the other hooks") {
  nn::ReLU relu;
  const Tensor x = tensor({-1.0, 2.0});
  Events events;
  log_hooks(relu, "relu", events);
  const HookHandle around =
      relu.register_around_hook([&](const std::vector<Tensor>& in, const TensorFunction& forward) {
        events.emplace_back("around");
        return std::vector{forward({-in[0]})[0] + 10};
      });
  require_close(relu(x), {11, 10});
  REQUIRE(events == Events{"> relu", "around", "< relu"});
  REQUIRE_ERROR(relu.register_around_hook(nullptr), "already");

  around.remove();
  relu.register_around_hook([](const std::vector<Tensor>& in, const TensorFunction&) { return in; });
  require_close(relu(x), x);
}

TEST_CASE("a hook may remove itself, and a graph or handle may outlive its module") {
  auto layer = std::make_unique<nn::Linear>(2, 1);
  int calls = 0;
  HookHandle once;
  once = layer->register_forward_pre_hook([&](auto&&...) {
    once.remove();
    ++calls;
  });
  const HookHandle late = layer->register_backward_hook([&](nn::ModuleBase&) { ++calls; });
  const Tensor loss = (*layer)(ones({2})) + (*layer)(ones({2}));
  const Tensor bias = layer->bias;
  layer.reset();
  loss.backward();
  late.remove();
  REQUIRE(calls == 1);
  require_close(bias.grad(), {2});
}

TEST_CASE("anomaly mode names the first operation and its module, forward and backward", "[device]") {
  const bool recomputes = GENERATE(false, true);
  const auto run = [&](const std::function<Tensor(const Tensor&)>& function) { run_watched(function, recomputes); };
  REQUIRE_ERROR(run([](const Tensor& x) { return exp(log(x - 2)); }), "log in module 'body.1'", "2 NaN");
  REQUIRE_ERROR(run([](const Tensor& x) { return 1 / x * 0; }), "div in module 'body.1'", "1 infinite");
  REQUIRE_ERROR(run([](const Tensor& x) { return x * x.detach().clone().div_(0); }), "div_ in module 'body.1'");
  REQUIRE_ERROR(run([](const Tensor& x) { return sqrt(x * 1); }), "the gradient of sqrt in module 'body.1'");
  REQUIRE_ERROR(run([](const Tensor& x) { return x * std::nan("") + 1; }), "mul in module 'body.1'");
}

TEST_CASE("anomaly mode finds f16 overflows in casts, products and sums of gradients", "[device]") {
  REQUIRE_ERROR(run_watched([](const Tensor& x) {
                  const AutocastGuard autocast(DType::f16);
                  return matmul(x * 300, x * 300);
                }),
                "matmul in module 'body.1'", "f16");
  REQUIRE_ERROR(run_watched([](const Tensor& x) { return x.to(DType::f16).to(DType::f32) * 1e6; }),
                "gathering the gradient for to in module 'body.1'", "f16");
  REQUIRE_ERROR(run_watched([](const Tensor& x) {
                  const Tensor half = x.to(DType::f16) / 4;
                  return (half * 40000).to(DType::f32) + (half * 40000).to(DType::f32);
                }),
                "gathering the gradient for div in module 'body.1'");
}

TEST_CASE("anomaly mode lets masks pass, and is off outside its guard", "[device]") {
  nn::TransformerBlock block(8, 2, {.attention_dropout = GENERATE(0.0, 0.1), .is_causal = true});
  block.to(test::device());
  const Tensor x = randn({2, 3, 8}, {.device = test::device()});
  const Tensor visible = tensor({false, true, true}, {.device = test::device()});
  {
    const DetectAnomalyGuard watching;
    REQUIRE_NOTHROW(block(x, visible).sum().backward());
    REQUIRE_NOTHROW(block(x, where(visible, 0.0, -HUGE_VAL)).sum().backward());
  }
  REQUIRE(isnan(log(x - 100)).all().item<bool>());
}

}  // namespace hooks_test
