#include <algorithm>
#include <cmath>
#include <functional>

#include "core/settings.h"
#include "data/cifar10.h"
#include "nn/init.h"
#include "nn/models/classifiers.h"
#include "optim/grad_scaler.h"
#include "optim/sgd.h"
#include "tests/optim/support.h"

namespace layer_scaler_test {

using namespace tessera;
using test::gradients_of;
using test::joined;
using test::normal_noise;

namespace {

using Scales = std::map<std::string, double>;

Scales scales_of(const optim::LayerScaler& scaler) {
  Scales scales;
  for (const auto& [name, scale] : scaler.layer_scales()) scales[name] = scale.item<double>();
  return scales;
}

struct Scenario {
  std::function<std::unique_ptr<nn::Module>()> make_model;
  std::function<Tensor(nn::Module&, int64_t step)> loss;
  Scales scales;
  optim::SGDOptions sgd;
  int64_t steps;
};

/// Trains a plain and a scaled copy side by side. Powers of two round nothing, so the two agree in every bit.
void require_scaled_run_equals_plain(const Scenario& scenario, std::optional<DType> autocast = {}) {
  set_deterministic(true);
  const auto plain = scenario.make_model();
  const auto scaled = scenario.make_model();
  const Tensor start = joined(plain->state_dict());
  optim::SGD plain_optimizer(plain->parameters(), scenario.sgd);
  optim::SGD optimizer(scaled->parameters(), scenario.sgd);
  optim::LayerScaler scaler(*scaled, {.scales = scenario.scales});

  for (int64_t step = 0; step < scenario.steps; ++step) {
    CAPTURE(step);
    plain_optimizer.zero_grad();
    optimizer.zero_grad();
    {
      const AutocastGuard mode(autocast);
      scenario.loss(*plain, step).backward();
      scaler.backward(scenario.loss(*scaled, step));
    }
    for (const auto& [name, parameter] : scaled->named_parameters()) {
      CAPTURE(name);
      const auto listed = scenario.scales.find(name.substr(0, name.find('.')));
      const double scale = listed == scenario.scales.end() ? 1 : listed->second;
      REQUIRE(equal(parameter.grad(), plain->get_parameter(name).grad() * scale));
    }
    // Both ways to unscale get their turn.
    if ((scenario.steps - step) % 2 == 1) scaler.unscale_(optimizer);
    plain_optimizer.step();
    REQUIRE_FALSE(scaler.step(optimizer).skipped.item<bool>());
    scaler.update();
  }
  REQUIRE(equal(joined(gradients_of(*scaled)), joined(gradients_of(*plain))));
  REQUIRE(equal(joined(scaled->state_dict()), joined(plain->state_dict())));
  REQUIRE_FALSE(equal(joined(plain->state_dict()), start));
}

Scenario blobs_scenario() {
  Generator generator(10);
  const Tensor blob = remainder(arange(40), 3);
  const Tensor centres = rand({3, 2}, {}, generator) * 20 - 10;
  const Tensor points = (centres.index_select(0, blob) + 1.5 * randn({40, 2}, {}, generator)).to(test::device());
  const Tensor labels = (blob != 0).to(test::device(), DType::f32).unsqueeze(1);
  const auto make_model = [] {
    manual_seed(7);
    auto model = std::make_unique<nn::Sequential>();
    model->push_back(std::make_shared<nn::Linear>(2, 10), "fc1");
    model->append<nn::ReLU>();
    model->push_back(std::make_shared<nn::Linear>(10, 10), "fc2");
    model->append<nn::ReLU>();
    model->push_back(std::make_shared<nn::Linear>(10, 1), "fc3");
    model->append<nn::Sigmoid>();
    model->append<nn::Identity>();
    model->to(test::device());
    return model;
  };
  return {.make_model = make_model,
          .loss = [=](nn::Module& model, int64_t) { return binary_cross_entropy_with_logits(model(points), labels); },
          .scales = {{"fc1", 1024}, {"fc2", 512}, {"fc3", 1024}},
          .sgd = {.lr = 0.001},
          .steps = 2};
}

constexpr int64_t cifar_steps_per_epoch = 391;

Scenario convnet_scenario(int64_t steps) {
  const std::vector<Tensor> train = data::load_cifar10(test::data_dir()).train.tensors();
  const auto make_model = [] {
    manual_seed(24);
    auto model = std::make_unique<nn::models::ConvNet>();
    model->to(test::device());
    return model;
  };
  const auto loss = [train](nn::Module& model, int64_t step) {
    const int64_t first = step % cifar_steps_per_epoch * 128;
    const Tensor images = train[0].slice(0, first, first + 128).to(test::device(), DType::f32);
    return cross_entropy(model((images / 255 - 0.5) / 0.5), train[1].slice(0, first, first + 128).to(test::device()));
  };
  return {.make_model = make_model,
          .loss = loss,
          .scales = {{"conv1", 128}, {"conv2", 256}, {"fc1", 512}, {"fc2", 1024}, {"fc3", 8192}},
          .sgd = {.lr = 0.001, .momentum = 0.9},
          .steps = steps};
}

/// Three layers, wired as `wiring` says.
struct Graph : nn::Module {
  using Wiring = std::function<Tensor(Graph&, const Tensor&)>;
  explicit Graph(Wiring function) : wiring(std::move(function)) { to(test::device()); }
  Tensor forward(const Tensor& x) override { return wiring(*this, x); }

  Wiring wiring;
  nn::Linear& a = add<nn::Linear>("a", 6, 6);
  nn::Linear& b = add<nn::Linear>("b", 6, 6);
  nn::Linear& c = add<nn::Linear>("c", 6, 6);
};

/// Calls its activation as a function, so that no module stands for it.
struct TanhBetween : nn::Sequential {
  Tensor forward(const Tensor& x) override {
    Tensor y = x;
    for (const nn::Segment& segment : segments()) y = tanh(segment.run({y})[0]);
    return y;
  }
};

/// Twelve layers that each shrink the gradient sixteenfold, so that it spans 2^44: more than f16 does.
class DeepNetwork {
 public:
  explicit DeepNetwork(nn::Sequential& empty) : model_(empty) {
    manual_seed(0);
    for (int layer = 0; layer < 12; ++layer) {
      const nn::Linear& linear = model_.append<nn::Linear>(32, 32);
      nn::init::orthogonal_(linear.weight, 1.0 / 16);
      nn::init::normal_(linear.bias);
    }
    model_.to(test::device());
    mse_loss(model_(inputs_), targets_).backward();
    exact_ = gradients_of(model_);
  }

  /// Takes a step that moves no weight, and gives the error of the worst weight gradient; infinity after an overflow.
  double worst_error(optim::GradScaler& scaler) {
    optim::SGD optimizer(model_.parameters(), {.lr = 0});
    optimizer.zero_grad();
    const AutocastGuard autocast(DType::f16);
    scaler.backward(mse_loss(model_(inputs_), targets_));
    scaler.unscale_(optimizer);
    const bool skipped = scaler.step(optimizer).skipped.item<bool>();
    scaler.update();
    double worst = 0;
    for (const auto& [name, gradient] : gradients_of(model_)) {
      if (name.ends_with("weight")) worst = std::max(worst, test::relative_error(gradient, exact_.at(name)));
    }
    return skipped ? HUGE_VAL : worst;
  }

 private:
  nn::Sequential& model_;
  Tensor inputs_ = normal_noise({16, 32}, 1);
  Tensor targets_ = normal_noise({16, 32}, 2);
  StateDict exact_;
};

}  // namespace

TEST_CASE("layer scales: the MLP on blobs trains as without them", "[device]") {
  require_scaled_run_equals_plain(blobs_scenario());
  require_scaled_run_equals_plain(blobs_scenario(), DType::bf16);
}

TEST_CASE("layer scales: the MLP on blobs in f16 has the gradients of f32", "[device]") {
  const Scenario scenario = blobs_scenario();
  // The second loss is so small that its f16 gradients vanish without scales.
  const double weight = GENERATE(1.0, 0x1p-24);
  const auto gradients = [&](std::optional<DType> autocast, double loss_scale, const Scales& scales) {
    const auto model = scenario.make_model();
    optim::SGD optimizer(model->parameters());
    optim::LayerScaler scaler(*model, {.scales = scales, .loss = optim::GradScalerOptions{.init_scale = loss_scale}});
    const AutocastGuard mode(autocast);
    scaler.backward(scenario.loss(*model, 0) * weight);
    scaler.unscale_(optimizer);
    return joined(gradients_of(*model));
  };
  Scales scales = scenario.scales;
  for (auto& entry : scales) entry.second /= weight;
  const Tensor exact = gradients({}, 1, {});
  REQUIRE(test::relative_error(gradients(DType::f16, 1 / weight, scales), exact) < 0.01);
  if (weight < 1) REQUIRE(gradients(DType::f16, 1, {}).norm().item<double>() == 0);
}

TEST_CASE("layer scales: the ConvNet on CIFAR-10 trains as without them", "[device][cifar][heavy]") {
  require_scaled_run_equals_plain(convnet_scenario(20));
}

TEST_CASE("layer scales: the ConvNet on CIFAR-10 trains as without them for two epochs", "[device][cifar][.slow]") {
  require_scaled_run_equals_plain(convnet_scenario(2 * cifar_steps_per_epoch));
}

TEST_CASE("layer scales: any graph trains as without them", "[device]") {
  const std::map<std::string, Graph::Wiring> wirings{
      {"chain, last layer scaled", [](Graph& g, const Tensor& x) { return g.c(tanh(g.b(g.a(x)))); }},
      {"against the declared order", [](Graph& g, const Tensor& x) { return g.a(g.c(tanh(g.b(x)))); }},
      {"residual",
       [](Graph& g, const Tensor& x) {
         const Tensor first = g.a(x);
         const Tensor second = first + g.b(tanh(first));
         return second + g.c(second) + first;
       }},
      {"branching",
       [](Graph& g, const Tensor& x) {
         const std::vector<Tensor> halves = g.a(x).chunk(2);
         return cat({g.b(halves[0]) * g.c(halves[1]), g.c(halves[0])});
       }},
      {"reused", [](Graph& g, const Tensor& x) { return g.a(g.c(tanh(g.a(g.b(g.a(x)))))); }},
      {"weights used outside their layer",
       [](Graph& g, const Tensor& x) { return linear(g.c(g.b(g.a(x))), g.a.weight, g.b.bias) * g.c.bias; }},
      {"edited in place",
       [](Graph& g, const Tensor& x) {
         const Tensor y = g.a(x);
         y.narrow(1, 1, 3).add_(g.b(x).narrow(1, 0, 3));
         return g.c(y);
       }},
  };
  for (const auto& entry : wirings) {
    for (const Scales& scales : {Scales{{"a", 4096}, {"b", 0.25}, {"c", 32}}, Scales{{"b", 512}}}) {
      CAPTURE(entry.first, scales.size());
      require_scaled_run_equals_plain(
          {.make_model =
               [&] {
                 manual_seed(2);
                 return std::make_unique<Graph>(entry.second);
               },
           .loss = [](nn::Module& model,
                      int64_t step) { return mse_loss(model(normal_noise({4, 6}, step)), normal_noise({4, 6}, 9)); },
           .scales = scales,
           .sgd = {.lr = 0.1, .momentum = 0.9, .weight_decay = 0.01},
           .steps = 4});
    }
  }
}

TEST_CASE("layer scales: the nearest listed module decides, and the loss scale covers the rest", "[device]") {
  nn::Sequential model;
  model.push_back(std::shared_ptr(test::make_mlp({3, 3, 3})), "body");
  model.push_back(std::shared_ptr(test::make_mlp({3, 3})), "head");
  model(normal_noise({2, 3}, 0)).sum().backward();
  const StateDict plain = gradients_of(model);
  model.zero_grad();

  optim::LayerScaler scaler(
      model, {.scales = {{"body", 8}, {"body.fc2", 64}}, .loss = optim::GradScalerOptions{.init_scale = 2}});
  scaler.backward(model(normal_noise({2, 3}, 0)).sum());
  for (const auto& [name, scale] : Scales{{"body.fc1.weight", 8}, {"body.fc2.weight", 64}, {"head.fc1.weight", 2}}) {
    REQUIRE(equal(model.get_parameter(name).grad(), plain.at(name) * scale));
  }
}

TEST_CASE("deep f16 network: every single loss scale leaves a gradient over 50% wrong", "[device]") {
  nn::Sequential model;
  DeepNetwork network(model);
  for (int exponent = -8; exponent <= 64; ++exponent) {
    CAPTURE(exponent);
    optim::GradScaler scaler({.init_scale = std::ldexp(1.0, exponent)});
    REQUIRE(network.worst_error(scaler) > 0.5);
  }
}

TEST_CASE("deep f16 network: given layer scales leave every gradient within 1%", "[device]") {
  nn::Sequential model;
  DeepNetwork network(model);
  Scales scales;
  for (int layer = 0; layer < 12; ++layer) scales[std::to_string(layer)] = std::ldexp(1.0, 8 + 4 * (11 - layer));
  optim::LayerScaler scaler(model, {.scales = scales});
  REQUIRE(network.worst_error(scaler) < 0.01);
}

TEST_CASE("deep f16 network: automatic layer scales leave every gradient within 1%", "[device]") {
  nn::Sequential model;
  DeepNetwork network(model);
  optim::LayerScaler scaler(model, {.automatic = true});
  for (int step = 0; step < 3; ++step) REQUIRE(std::isfinite(network.worst_error(scaler)));
  for (int step = 0; step < 5; ++step) REQUIRE(network.worst_error(scaler) < 0.01);

  optim::LayerScaler resumed(model, {.automatic = true});
  resumed.load_state_dict(scaler.state_dict());
  REQUIRE(network.worst_error(resumed) < 0.01);
}

TEST_CASE("deep f16 network: automatic scales also carry gradients through plain function calls", "[device]") {
  TanhBetween model;
  DeepNetwork network(model);
  optim::LayerScaler scaler(model, {.automatic = true});
  for (int step = 0; step < 3; ++step) REQUIRE(std::isfinite(network.worst_error(scaler)));
  REQUIRE(network.worst_error(scaler) < 0.01);
}

TEST_CASE("layer scales: automatic ones recover from an overflow, and leave listed ones alone", "[device]") {
  const auto model = test::make_mlp({4, 4, 4, 4});
  optim::SGD optimizer(model->parameters(), {.lr = 0});
  optim::LayerScaler scaler(*model, {.scales = {{"fc1", 0.125}}, .automatic = true});
  std::vector<bool> skipped;
  for (int step = 0; step < 8; ++step) {
    optimizer.zero_grad();
    const AutocastGuard autocast(DType::f16);
    scaler.backward((*model)(normal_noise({4, 4}, 0)).sum() * 1000);
    skipped.push_back(scaler.step(optimizer).skipped.item<bool>());
    scaler.update();
  }
  // 1000 overflows at the starting scale of 1024 and 2^6 nearly does, so at most three steps are lost.
  REQUIRE(skipped[0]);
  REQUIRE(std::count(skipped.begin() + 3, skipped.end(), true) == 0);
  const auto lost = static_cast<int>(std::count(skipped.begin(), skipped.end(), true));
  REQUIRE(scales_of(scaler).at("fc1") == std::ldexp(0.125, -lost));
}

TEST_CASE("layer scales: automatic ones follow the largest element, however the batch is split", "[device]") {
  const int64_t parts = GENERATE(1, 4, 16);
  CAPTURE(parts);
  const auto model = test::make_mlp({4, 4, 4});
  optim::SGD optimizer(model->parameters(), {.lr = 0});
  optim::LayerScaler scaler(*model, {.automatic = true});
  const AutocastGuard autocast(DType::f16);
  for (const Tensor& part : normal_noise({64, 4}, 0).chunk(parts)) scaler.backward((*model)(part).sum() / 64);
  scaler.step(optimizer);
  scaler.update();
  const Scales split = scales_of(scaler);

  optimizer.zero_grad();
  optim::LayerScaler whole(*model, {.automatic = true});
  whole.backward((*model)(normal_noise({64, 4}, 0)).sum() / 64);
  whole.step(optimizer);
  whole.update();
  CHECK(split == scales_of(whole));
  CHECK(split.at("fc2") > 1024);
}

TEST_CASE("layer scales: an overflow skips the whole step, and the next one is right", "[device]") {
  const auto plain = test::make_mlp({3, 4, 4, 2});
  const auto model = test::make_mlp({3, 4, 4, 2});
  optim::SGD plain_optimizer(plain->parameters(), {.lr = 0.1, .momentum = 0.9});
  optim::SGD optimizer(model->parameters(), {.lr = 0.1, .momentum = 0.9});
  optim::LayerScaler scaler(*model,
                            {.scales = {{"fc1", 16}, {"fc2", 64}, {"fc3", 256}},
                             .policy = {.growth_interval = 2, .hysteresis = 1, .min_scale = 16, .max_scale = 512}});
  struct Step {
    const char* poisoned;
    Scales after;
  };
  const std::vector<Step> steps{{nullptr, {{"fc1", 16}, {"fc2", 64}, {"fc3", 256}}},
                                {"fc2.bias", {{"fc1", 32}, {"fc2", 32}, {"fc3", 512}}},
                                {nullptr, {{"fc1", 32}, {"fc2", 32}, {"fc3", 512}}},
                                {nullptr, {{"fc1", 64}, {"fc2", 64}, {"fc3", 512}}},
                                {"fc1.weight", {{"fc1", 32}, {"fc2", 64}, {"fc3", 512}}},
                                {"fc1.weight", {{"fc1", 16}, {"fc2", 128}, {"fc3", 512}}},
                                {"fc1.weight", {{"fc1", 16}, {"fc2", 128}, {"fc3", 512}}},
                                {nullptr, {{"fc1", 16}, {"fc2", 256}, {"fc3", 512}}}};
  for (size_t index = 0; index < steps.size(); ++index) {
    CAPTURE(index);
    const Tensor x = normal_noise({5, 3}, index);
    optimizer.zero_grad();
    scaler.backward(square((*model)(x)).mean());
    if (steps[index].poisoned != nullptr) {
      model->get_parameter(steps[index].poisoned).grad()[0].fill_(index % 2 == 1 ? HUGE_VAL : std::nan(""));
    } else {
      plain_optimizer.zero_grad();
      square((*plain)(x)).mean().backward();
      plain_optimizer.step();
    }
    REQUIRE(scaler.step(optimizer).skipped.item<bool>() == (steps[index].poisoned != nullptr));
    scaler.update();
    REQUIRE(scales_of(scaler) == steps[index].after);
    REQUIRE(equal(joined(model->state_dict()), joined(plain->state_dict())));
  }
}

TEST_CASE("layer scales: a layer that overflows only in what it passes on backs off", "[device]") {
  Graph model([](Graph& g, const Tensor& x) { return g.c(g.b(x)); });
  nn::init::constant_(model.c.weight, 100);
  optim::SGD optimizer(model.parameters(), {.lr = 0});
  optim::LayerScaler scaler(model, {.scales = {{"b", 1}, {"c", 512}}});
  // c passes on 600 times its scale, which fits f16 once that is 64.
  for (const double scale : {256, 128, 64, 64}) {
    optimizer.zero_grad();
    const double before = scales_of(scaler).at("c");
    const AutocastGuard autocast(DType::f16);
    scaler.backward(model(normal_noise({1, 6}, 0)).sum());
    REQUIRE(isfinite(model.c.weight.grad()).all().item<bool>());
    REQUIRE(scaler.step(optimizer).skipped.item<bool>() == (before > 64));
    scaler.update();
    REQUIRE(scales_of(scaler).at("c") == scale);
  }
}

TEST_CASE("layer scales: bad names and settings are refused, and an empty map checks nothing") {
  const auto model = test::make_mlp({2, 2, 2}, Device::cpu());
  REQUIRE_INPUT_ERROR(optim::LayerScaler(*model, {.scales = {{"fc9", 2}}}), "fc9", "fc1");
  REQUIRE_INPUT_ERROR(optim::LayerScaler(*model, {.scales = {{"fc1.weight", 2}}}), "fc1.weight");
  for (const double scale : {0.0, -1.0, HUGE_VAL, std::nan("")}) {
    REQUIRE_INPUT_ERROR(optim::LayerScaler(*model, {.scales = {{"fc1", scale}}}), "scale");
  }
  optim::LayerScaler other(*model, {.scales = {{"fc1", 2}}});
  REQUIRE_INPUT_ERROR(other.load_state_dict(optim::LayerScaler(*model, {.scales = {{"fc2", 2}}}).state_dict()), "fc1");

  optim::SGD optimizer(model->parameters());
  optim::LayerScaler scaler(*model, {});
  scaler.backward((*model)(ones({1, 2})).sum() * HUGE_VAL);
  const optim::StepResult result = scaler.step(optimizer);
  scaler.update();
  REQUIRE_FALSE((result.skipped.item<bool>() || result.grad_norm.defined()));
}

}  // namespace layer_scaler_test
