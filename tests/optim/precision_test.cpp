#include <cmath>

#include "core/dispatch/launch.h"
#include "nn/convolution.h"
#include "nn/models/classifiers.h"
#include "nn/models/vit.h"
#include "nn/normalization.h"
#include "optim/adam.h"
#include "optim/grad_scaler.h"
#include "optim/schedule.h"
#include "optim/sgd.h"
#include "tests/optim/support.h"

namespace precision_test {

using namespace tessera;
using test::joined;
using test::normal_noise;

namespace {

/// The scale after each step, of which those marked x overflow.
std::vector<double> scales_along(optim::GradScaler& scaler, const std::string& steps) {
  const Tensor weight = ones({2}, {.device = test::device(), .requires_grad = true});
  optim::SGD optimizer({weight});
  std::vector<double> scales;
  for (const char step : steps) {
    optimizer.zero_grad();
    scaler.backward((weight * (step == 'x' ? HUGE_VAL : 1.0)).sum());
    REQUIRE(scaler.step(optimizer).skipped.item<bool>() == (step == 'x'));
    scaler.update();
    scales.push_back(scaler.loss_scale().item<double>());
  }
  return scales;
}

/// The dtypes of the results of forward products.
class ProductTypes final : public detail::LaunchObserver {
 public:
  void on_launch(const detail::Launch& work) override {
    const std::string name = work.op.name();
    if (name == "Matmul" || name == "Conv2d") {
      work.op.for_each_output([&](const detail::Array& out) { seen.push_back(out.dtype()); });
    }
    proceed(work);
  }

  std::vector<DType> seen;
};

struct Precision {
  const char* name;
  std::optional<DType> autocast;
  std::optional<DType> weights;
  bool scaled;
  double tolerance;
};

/// How far three clipped steps, each of two micro-batches, move the weights.
Tensor update_in(const Precision& precision) {
  const auto model = test::make_mlp({8, 16, 4});
  if (precision.weights) model->to(*precision.weights, {.master_weights = true});
  const Tensor start = joined(model->state_dict());
  optim::SGD optimizer(model->parameters(), {.lr = 0.01, .momentum = 0.9});
  optim::GradScaler scaler({.init_scale = 4096, .enabled = precision.scaled});
  for (uint64_t step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    for (const uint64_t seed : {4 * step, 4 * step + 2}) {
      const AutocastGuard autocast(precision.autocast);
      const Tensor x = normal_noise({8, 8}, seed).to(precision.weights.value_or(DType::f32));
      scaler.backward(mse_loss((*model)(x), normal_noise({8, 4}, seed + 1)) / 2);
    }
    // The limit bites only in the last step, as clipping would hide a wrong scale.
    const optim::StepResult result = scaler.step(optimizer, {.clip_norm = step == 2 ? 0.1 : 1e9});
    REQUIRE(result.grad_norm.item<double>() > 0.1);
    scaler.update();
  }
  return joined(model->state_dict()) - start;
}

}  // namespace

TEST_CASE("loss scale: it moves as worked by hand", "[device]") {
  struct Case {
    optim::ScalePolicy policy;
    std::string steps;
    std::vector<double> scales;
  };
  const std::vector<Case> cases{
      // Only growth resets the count of overflows.
      {{.growth_interval = 3}, "x.x.x...x.x", {16, 16, 8, 8, 4, 4, 4, 8, 8, 8, 4}},
      // Only overflows in a row count.
      {{.growth_interval = 3, .reset_on_clean_step = true}, "x.x.xxxx...x", {16, 16, 16, 16, 16, 8, 8, 4, 4, 4, 8, 8}},
      {{.growth_interval = 2, .hysteresis = 1}, ".x.x....", {16, 8, 8, 4, 4, 8, 8, 16}},
      {{.hysteresis = 0}, ".x.", {16, 8, 8}},
      {{.growth_factor = 3, .backoff_factor = 0.25, .growth_interval = 1, .hysteresis = 1}, "..x", {48, 144, 36}},
      {{.growth_interval = 1, .hysteresis = 1, .min_scale = 6, .max_scale = 40},
       "...xxxx.",
       {32, 40, 40, 20, 10, 6, 6, 12}},
  };
  for (const Case& test_case : cases) {
    // A run that is saved and resumed at any point carries on alike.
    for (size_t cut = 0; cut < test_case.steps.size(); ++cut) {
      CAPTURE(test_case.steps, cut);
      optim::GradScaler first({.init_scale = 16, .policy = test_case.policy});
      optim::GradScaler second({.init_scale = 32, .policy = test_case.policy});
      std::vector<double> scales = scales_along(first, test_case.steps.substr(0, cut));
      second.load_state_dict(first.state_dict());
      for (const double scale : scales_along(second, test_case.steps.substr(cut))) scales.push_back(scale);
      REQUIRE(scales == test_case.scales);
    }
  }
}

TEST_CASE("loss scale: bad settings, state and order are refused") {
  REQUIRE_INPUT_ERROR(optim::GradScaler({.policy = {.growth_factor = 1}}), "growth_factor");
  REQUIRE_INPUT_ERROR(optim::GradScaler({.policy = {.backoff_factor = 1}}), "backoff_factor");
  REQUIRE_INPUT_ERROR(optim::GradScaler({.policy = {.backoff_factor = 0}}), "backoff_factor");
  REQUIRE_INPUT_ERROR(optim::GradScaler({.policy = {.growth_interval = 0}}), "growth_interval");
  REQUIRE_INPUT_ERROR(optim::GradScaler({.policy = {.hysteresis = -1}}), "hysteresis");
  REQUIRE_INPUT_ERROR(optim::GradScaler({.policy = {.max_scale = 8}}), "65536", "max_scale 8");

  optim::GradScaler scaler;
  REQUIRE_ERROR(scaler.update(), "no step");
  StateDict state = optim::GradScaler({.init_scale = 2}).state_dict();
  state.erase("overflows");
  REQUIRE_INPUT_ERROR(scaler.load_state_dict(state), "overflows", "missing");
  REQUIRE(scaler.loss_scale().item<double>() == 65536);
}

TEST_CASE("an overflow is reported, and leaves all but the schedule where it was", "[device]") {
  const auto model = test::make_mlp({4, 4, 2});
  model->to(DType::f16, {.master_weights = true});
  optim::AdamW optimizer(model->parameters());
  optim::LRScheduler scheduler(optimizer, optim::step_schedule(1, 0.5));
  optim::GradScaler scaler({.init_scale = 1024});
  const auto step = [&](double weight) {
    optimizer.zero_grad();
    scaler.backward((*model)(normal_noise({4, 4}, 0).to(DType::f16)).to(DType::f32).sum() * weight);
    const optim::StepResult result = scaler.step(optimizer);
    scaler.update();
    return result.skipped.item<bool>();
  };

  REQUIRE_FALSE(step(1));
  const Tensor weights = joined(model->state_dict());
  const Tensor rounded = model->parameters()[0].detach().clone();
  const Tensor moments = joined(optimizer.state_dict());
  REQUIRE(step(100));
  REQUIRE(equal(joined(model->state_dict()), weights));
  REQUIRE(equal(model->parameters()[0], rounded));
  REQUIRE(equal(joined(optimizer.state_dict()), moments));

  scheduler.step();
  REQUIRE(optimizer.lr() == 0.0005);
  REQUIRE_FALSE(step(1));
  REQUIRE(optimizer.state_dict().at("state.0.step").item<int64_t>() == 2);
}

TEST_CASE("gradients remember their scale through accumulation, clipping and unscaling", "[device]") {
  const Tensor weight = zeros({2}, {.device = test::device(), .requires_grad = true});
  const Tensor slope = tensor({3.0, 4.0}, {.device = test::device()});
  optim::SGD optimizer({weight}, {.lr = 1});
  optim::GradScaler scaler({.init_scale = 8, .policy = {.growth_interval = 1}});
  scaler.backward((weight * slope).sum());
  test::require_close(weight.grad(), {24, 32});
  REQUIRE(scaler.step(optimizer).grad_norm.item<double>() == 5);
  scaler.update();

  scaler.backward((weight * slope).sum());
  (weight * slope).sum().backward();
  REQUIRE(optim::clip_grad_norm_({weight}, 10).item<double>() == 15);
  scaler.unscale_(optimizer);
  scaler.unscale_(optimizer);
  test::require_close(weight.grad(), {6, 8});
  scaler.step(optimizer);
  test::require_close(weight, {-9, -12});
}

TEST_CASE("a training step never reads on the host") {
  // Reading a meta tensor throws.
  const Device meta = Device::meta();
  nn::models::ResNet9 resnet;
  nn::models::ViT vit({.depth = 2, .dropout = 0.1, .drop_path = 0.1});
  vit.get_submodule("blocks.1").set_recompute();
  for (nn::Module* model : std::vector<nn::Module*>{&resnet, &vit}) {
    model->to(meta);
    model->to(DType::f16, {.master_weights = true});
    optim::AdamW optimizer(model->parameters(), {.beta2_growth = 0.8});
    optim::LRScheduler scheduler(optimizer, optim::cosine_schedule(10));
    optim::GradScaler loss_scaler;
    optim::LayerScaler layer_scaler(*model,
                                    {.scales = {{"head", 8}}, .automatic = true, .loss = optim::GradScalerOptions{}});
    for (optim::GradScaler* scaler : std::vector<optim::GradScaler*>{&loss_scaler, &layer_scaler, &layer_scaler}) {
      optimizer.zero_grad();
      const AutocastGuard autocast(DType::f16);
      scaler->backward(
          cross_entropy((*model)(normal_noise({4, 3, 32, 32}, 0, meta)), randint(0, 10, {4}, {.device = meta})));
      const optim::StepResult result = scaler->step(optimizer, {.clip_norm = 1});
      scaler->update();
      scheduler.step();
      REQUIRE_ERROR(result.skipped.item<bool>(), "meta");
    }
  }
}

TEST_CASE("autocast: matmul and convolution outputs really are 16-bit", "[device][math]") {
  const DType dtype = GENERATE(DType::f16, DType::bf16);
  const TensorOptions here{.device = test::device()};
  // Each result is 2049, which neither type can hold.
  const Tensor a = tensor({{2048.0, 1.0}}, here);
  const Tensor b = ones({1, 2}, here);
  const AutocastGuard autocast(dtype);
  for (const Tensor& product : {matmul(a, b.t()), linear(a, b), conv2d(a.view({1, 2, 1, 1}), b.view({1, 2, 1, 1}))}) {
    REQUIRE(product.dtype() == dtype);
    REQUIRE(product.item<double>() == 2048);
  }
  REQUIRE(std::isinf(linear(a, b * 64).item<double>()) == (dtype == DType::f16));
  REQUIRE((linear(a * 0x1p-20, b * 0x1p-20).item<double>() == 0) == (dtype == DType::f16));
  REQUIRE(linear(a.to(DType::f64), b.to(DType::f64)).item<double>() == 2049);

  nn::models::ConvNet model;
  model.to(test::device());
  const ProductTypes products;
  const Tensor logits = model(normal_noise({2, 3, 32, 32}, 0));
  REQUIRE(products.seen == std::vector<DType>(5, dtype));
  const Tensor loss = cross_entropy(logits, tensor({1, 2}, here));
  for (const Tensor& wide : {loss, logits.sum(), softmax(logits, 1), exp(logits)}) REQUIRE(wide.dtype() == DType::f32);
  loss.backward();
  for (const Tensor& parameter : model.parameters()) REQUIRE(parameter.grad().dtype() == DType::f32);

  const AutocastGuard off(std::nullopt);
  REQUIRE(linear(a, b).item<double>() == 2049);
  REQUIRE_ERROR(AutocastGuard(DType::i32), "autocast", "i32");
}

TEST_CASE("16-bit reductions, norms, softmax and losses accumulate in f32", "[device][math]") {
  const DType dtype = GENERATE(DType::f16, DType::bf16);
  // A running sum of ones stops at 2048 in f16, and at 256 in bf16.
  constexpr int64_t count = 1 << 15;
  const Tensor all_ones = ones({count, 1}, {.dtype = dtype, .device = test::device()});
  const Tensor signs = cat({all_ones, -all_ones});
  const auto value = [](const Tensor& result) { return result.flatten()[0].item<double>(); };
  REQUIRE(value(all_ones.sum()) == count);
  REQUIRE(value(all_ones.expand({count, 3}).contiguous().sum(0)) == count);
  REQUIRE(value((all_ones * 256).mean()) == 256);
  REQUIRE(value((signs * 4).norm()) == 1024);
  REQUIRE(value((signs * 64).var({}, {.correction = 0})) == 4096);
  REQUIRE(value(matmul(all_ones.t(), all_ones)) == count);
  REQUIRE(value(softmax(all_ones, 0)) == 1.0 / count);
  REQUIRE(value(layer_norm(signs.t() * 512, {2 * count})) == 1);
  REQUIRE(value(batch_norm(signs * 512, {}, {}, {}, {}, true)) == 1);
  REQUIRE(value(mse_loss(signs * 512, signs * 0)) == 512 * 512);
  test::require_close(cross_entropy(all_ones.t(), tensor({0}, {.device = test::device()})), {std::log(count)});
}

TEST_CASE("gradients of 16-bit weights add up in f32 across micro-batches", "[device]") {
  const DType dtype = GENERATE(DType::f16, DType::bf16);
  const TensorOptions narrow{.dtype = dtype, .device = test::device()};
  nn::Linear linear(1, 1);
  nn::Conv2d conv(1, 1, 1);
  for (nn::Module* layer : std::vector<nn::Module*>{&linear, &conv}) {
    layer->to(test::device());
    layer->to(dtype, {.master_weights = true});
    for (const double size : {2048, 1, 1, 1})
      (*layer)(ones({1, 1, 1, 1}, narrow)).backward(full({1, 1, 1, 1}, size, narrow));
    for (const Tensor& parameter : layer->parameters()) REQUIRE(parameter.grad().item<double>() == 2051);
  }
}

TEST_CASE("16-bit weights: masters keep small updates, norms stay f32, and the export type is chosen", "[device]") {
  const DType dtype = GENERATE(DType::f16, DType::bf16);
  nn::Sequential model;
  const Tensor weight = model.append<nn::Linear>(2, 2).weight;
  const nn::BatchNorm& batch_norm = model.append<nn::BatchNorm>(2);
  const nn::LayerNorm& layer_norm = model.append<nn::LayerNorm>(2);
  model.to(test::device());
  model.to(dtype, {.master_weights = true});
  REQUIRE(weight.dtype() == dtype);
  for (const Tensor& wide : {batch_norm.weight, batch_norm.running_var, layer_norm.bias}) {
    REQUIRE(wide.dtype() == DType::f32);
  }
  REQUIRE(model(normal_noise({3, 2}, 0).to(dtype)).dtype() == dtype);

  model.load_state_dict({{"0.weight", full({2, 2}, 1 + 0x1p-20)}}, false);
  optim::SGD optimizer({weight}, {.lr = 0x1p-14});
  weight.set_grad(ones({2, 2}));
  optimizer.step();
  REQUIRE(weight[0][0].item<double>() == 1);
  for (int step = 1; step < 256; ++step) optimizer.step();
  REQUIRE(weight[0][0].item<double>() == 1 - 0x1p-6);

  // An edit reaches the master, and the other elements keep their extra bits.
  weight.detach()[1].fill_(3);
  const double master = 1 - 0x1p-6 + 0x1p-20;
  test::require_close(model.state_dict().at("0.weight"), {master, master, 3, 3}, {.atol = 0});
  const StateDict exported = model.state_dict({.dtype = DType::f16});
  REQUIRE(exported.at("0.weight").dtype() == DType::f16);
  REQUIRE(exported.at("1.running_var").dtype() == DType::f16);
  REQUIRE(exported.at("1.num_batches_tracked").dtype() == DType::i64);
  model.to(DType::f32);
  test::require_close(weight, {master, master, 3, 3}, {.atol = 0});
}

TEST_CASE("each precision makes the reference update, with a scaler and without", "[device]") {
  const Tensor reference = update_in({"f64", {}, DType::f64, false, 0});
  const std::vector<Precision> precisions{{"f32", {}, {}, false, 1e-4},
                                          {"f32, scaled", {}, {}, true, 1e-4},
                                          {"bf16 autocast", DType::bf16, {}, false, 0.02},
                                          {"bf16 autocast, scaled", DType::bf16, {}, true, 0.02},
                                          {"f16 autocast, scaled", DType::f16, {}, true, 0.003},
                                          {"bf16 weights", {}, DType::bf16, false, 0.02},
                                          {"f16 weights, scaled", {}, DType::f16, true, 0.003},
                                          {"f16 weights and autocast, scaled", DType::f16, DType::f16, true, 0.003}};
  for (const Precision& precision : precisions) {
    CAPTURE(precision.name);
    REQUIRE(test::relative_error(update_in(precision), reference) < precision.tolerance);
  }
}

TEST_CASE("AdamW's beta2 grows as 1 - t^-c", "[device]") {
  const Tensor weight = ones({1}, {.dtype = DType::f64, .device = test::device(), .requires_grad = true});
  optim::AdamW optimizer({weight}, {.lr = 0.1, .betas = {0.9, 0.6}, .weight_decay = 0, .beta2_growth = 0.8});
  double expected = 1;
  double mean = 0;
  double mean_square = 0;
  for (int step = 1; step <= 12; ++step) {
    const double gradient = std::sin(step);
    const double beta2 = std::max(0.6, 1 - std::pow(step, -0.8));
    mean = 0.9 * mean + 0.1 * gradient;
    mean_square = beta2 * mean_square + (1 - beta2) * gradient * gradient;
    expected -= 0.1 * mean / (1 - std::pow(0.9, step)) / (std::sqrt(mean_square / (1 - std::pow(beta2, step))) + 1e-8);
    weight.set_grad(full({1}, gradient, {.dtype = DType::f64}));
    optimizer.step();
    test::require_close(weight, {expected}, {.atol = 1e-12});
  }
}

}  // namespace precision_test
