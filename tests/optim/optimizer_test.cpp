#include <cmath>
#include <functional>

#include "optim/adam.h"
#include "optim/custom_optimizer.h"
#include "optim/grad_scaler.h"
#include "optim/schedule.h"
#include "optim/sgd.h"
#include "tests/optim/support.h"

namespace optimizer_test {

using namespace tessera;
using test::joined;
using test::normal_noise;

namespace {

/// Adagrad whose rate falls with its own step count.
class Adagrad final : public optim::CustomOptimizer {
 public:
  explicit Adagrad(const optim::ParamGroups& params, double lr) : CustomOptimizer(params, lr) {}

 private:
  void update(optim::ParameterUpdate& parameter) override {
    const Tensor squares = parameter.state("squares").add_(square(parameter.grad));
    const Tensor steps = parameter.scalar_state("steps").add_(1);
    parameter.weight -= parameter.lr / steps * parameter.grad / sqrt(squares);
  }
};

class AssigningDescent final : public optim::CustomOptimizer {
 public:
  explicit AssigningDescent(const optim::ParamGroups& params) : CustomOptimizer(params, 0.5) {}

 private:
  void update(optim::ParameterUpdate& parameter) override {
    parameter.weight = parameter.weight - parameter.lr * parameter.grad;
  }
};

std::unique_ptr<optim::Optimizer> make_optimizer(const std::string& kind, const nn::ModuleBase& model) {
  const optim::ParamGroups groups{{.params = model.get_submodule("fc1").parameters(), .lr = 0.02, .weight_decay = 0.1},
                                  {.params = model.get_submodule("fc2").parameters()}};
  if (kind == "sgd") return std::make_unique<optim::SGD>(groups, optim::SGDOptions{.lr = 0.1, .momentum = 0.9});
  if (kind == "adamw") return std::make_unique<optim::AdamW>(groups, optim::AdamOptions{.beta2_growth = 0.8});
  return std::make_unique<Adagrad>(groups, 0.05);
}

/// All that a checkpoint holds. One bias is frozen, and the second step overflows.
struct Run {
  Run(const std::string& kind, DType dtype) : optimizer(make_optimizer(kind, *model)), input_type(dtype) {
    model->to(dtype, {.master_weights = true});
    model->get_parameter("fc1.bias").requires_grad_(false);
  }

  void train_until(int64_t end) {
    for (int64_t step = scheduler.current_step(); step < end; ++step) {
      optimizer->zero_grad();
      const Tensor loss = mse_loss((*model)(normal_noise({4, 3}, step).to(input_type)), normal_noise({4, 2}, 99));
      scaler.backward(step == 1 ? loss * HUGE_VAL : loss);
      scaler.step(*optimizer, {.clip_norm = 0.5});
      scaler.update();
      scheduler.step();
    }
  }

  std::unique_ptr<nn::Sequential> model = test::make_mlp({3, 5, 2});
  std::unique_ptr<optim::Optimizer> optimizer;
  DType input_type;
  optim::LRScheduler scheduler{*optimizer, optim::warmup_schedule(2, optim::cosine_schedule(6))};
  optim::GradScaler scaler{{.init_scale = 100, .policy = {.growth_interval = 3, .hysteresis = 1}}};
};

}  // namespace

TEST_CASE("a run resumed from files equals an unbroken one in every bit", "[device]") {
  const std::string kind = GENERATE("sgd", "adamw", "custom");
  const DType dtype = GENERATE(DType::f32, DType::f16);
  CAPTURE(kind, to_string(dtype));
  const test::TempDir folder;
  const auto through_file = [&](const StateDict& state) {
    save_safetensors(state, folder.path() / "state.safetensors");
    return load_safetensors(folder.path() / "state.safetensors");
  };
  Run unbroken(kind, dtype);
  unbroken.train_until(7);

  for (const int64_t cut : {0, 2, 4}) {
    Run before(kind, dtype);
    before.train_until(cut);  // Its gradients are still set.
    Run after(kind, dtype);
    after.model->load_state_dict(through_file(before.model->state_dict()));
    after.optimizer->load_state_dict(through_file(before.optimizer->state_dict()));
    after.scheduler.load_state_dict(through_file(before.scheduler.state_dict()));
    after.scaler.load_state_dict(through_file(before.scaler.state_dict()));
    after.train_until(7);
    REQUIRE(equal(joined(after.model->state_dict()), joined(unbroken.model->state_dict())));
    REQUIRE(equal(joined(after.optimizer->state_dict()), joined(unbroken.optimizer->state_dict())));
  }
}

TEST_CASE("optimizer state that is incomplete or foreign is refused, and nothing changes", "[device]") {
  const std::string kind = GENERATE("sgd", "adamw", "custom");
  Run source(kind, DType::f32);
  source.train_until(3);
  const StateDict saved = source.optimizer->state_dict();
  Run target(kind, DType::f32);
  target.train_until(1);
  const Tensor before = joined(target.optimizer->state_dict());

  for (const auto& [key, value] : saved) {
    CAPTURE(kind, key);
    StateDict broken = saved;
    broken[key] = zeros({7});
    REQUIRE_INPUT_ERROR(target.optimizer->load_state_dict(broken), key, "[7]");
    if (kind != "custom" && value.dim() > 0) {
      broken[key] = zeros({});
      REQUIRE_INPUT_ERROR(target.optimizer->load_state_dict(broken), key, "[]");
    }
    broken.erase(key);
    REQUIRE_INPUT_ERROR(target.optimizer->load_state_dict(broken), key.substr(0, 7));
  }
  StateDict extra = saved;
  extra["state.9.step"] = full({}, 1);
  REQUIRE_INPUT_ERROR(target.optimizer->load_state_dict(extra), "state.9.step", "unexpected");
  REQUIRE_INPUT_ERROR(target.optimizer->load_state_dict({}), "missing");
  const auto other = make_optimizer(kind == "sgd" ? "adamw" : "sgd", *target.model);
  REQUIRE_INPUT_ERROR(other->load_state_dict(saved), "state.0.");
  REQUIRE(equal(joined(target.optimizer->state_dict()), before));
}

TEST_CASE("a user's optimizer gets unscaled gradients, and its skipped steps are undone", "[device]") {
  const DType dtype = GENERATE(DType::f32, DType::bf16);
  const Tensor weight = ones({2}, {.dtype = dtype, .device = test::device(), .requires_grad = true});
  Adagrad optimizer({weight}, 0.5);
  optim::GradScaler scaler({.init_scale = 8});
  const auto step = [&](double slope) {
    optimizer.zero_grad();
    scaler.backward((weight * slope).sum());
    const bool skipped = scaler.step(optimizer).skipped.item<bool>();
    scaler.update();
    return skipped;
  };

  REQUIRE(step(HUGE_VAL));
  test::require_close(weight, {1, 1});
  REQUIRE_FALSE(step(3));
  REQUIRE(step(std::nan("")));
  test::require_close(weight, {0.5, 0.5});
  REQUIRE_FALSE(step(4));
  test::require_close(weight, {0.3, 0.3});
  test::require_close(optimizer.state_dict().at("state.0.squares"), {25, 25});
  REQUIRE(optimizer.state_dict().at("state.0.steps").item<double>() == 2);
}

TEST_CASE("a user's optimizer may assign the weight, and a user's schedule is any function", "[device]") {
  const Tensor weight = zeros({2, 3}, {.device = test::device()}).t().requires_grad_();
  AssigningDescent optimizer({weight});
  optim::LRScheduler scheduler(optimizer, [](int64_t step) { return 2.0 - static_cast<double>(step); });
  weight.set_grad(arange(6).view({3, 2}));
  for (int step = 0; step < 2; ++step) {
    optimizer.step();
    scheduler.step();
  }
  test::require_close(weight, arange(6).view({3, 2}) * -1.5);
  REQUIRE_ERROR(scheduler.step(), "LRScheduler", "-1", "step 3");
  REQUIRE(scheduler.current_step() == 2);
}

TEST_CASE("parameters that are frozen or unused are left alone, and bad lists are refused", "[device]") {
  const TensorOptions options{.device = test::device(), .requires_grad = true};
  const Tensor used = ones({2}, options);
  const Tensor unused = ones({2}, options);
  const Tensor frozen = ones({2}, options);
  optim::AdamW optimizer({used, unused, frozen}, {.lr = 0.5, .weight_decay = 0.5});
  (used * frozen).sum().backward();
  frozen.requires_grad_(false);
  optimizer.step();
  test::require_close(cat({used, unused, frozen}), {0.25, 0.25, 1, 1, 1, 1});

  REQUIRE_ERROR(optim::SGD({used, used}), "twice");
  REQUIRE_ERROR(optim::SGD({used * 2}), "leaf");
  REQUIRE_ERROR(optim::SGD(std::vector<Tensor>()), "empty");
  REQUIRE_ERROR(optimizer.add_param_group({.params = {used}}), "twice");
  REQUIRE_ERROR(optimizer.step({.clip_norm = 0}), "clip_norm");
  REQUIRE_ERROR(optimizer.set_lr(1, 3), "group 3");
}

}  // namespace optimizer_test
