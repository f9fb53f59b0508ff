#include <functional>
#include <map>
#include <memory>

#include "optim/adam.h"
#include "optim/rmsprop.h"
#include "optim/schedule.h"
#include "optim/sgd.h"
#include "tests/nn/parity.h"

namespace optimizers_parity {

// The twin of tests/oracle/optim.py.

using namespace tessera;
using namespace tessera::optim;

namespace {

using Tensors = std::vector<Tensor>;
using Make = std::function<std::unique_ptr<Optimizer>(const Tensors&)>;
/// Takes the step with this number, counted from 1, and returns any gradient norms.
using Step = Tensors (*)(Optimizer&, int);

ParamGroups groups(const Tensors& p) {
  return {ParamGroup{.params = {p[0]}, .weight_decay = 0}, ParamGroup{.params = {p.begin() + 1, p.end()}, .lr = 0.03}};
}

template <class O>
Make plain(const typename O::Options& options = {}) {
  return [=](const Tensors& parameters) { return std::make_unique<O>(parameters, options); };
}

template <class O>
Make grouped(const typename O::Options& options) {
  return [=](const Tensors& parameters) { return std::make_unique<O>(groups(parameters), options); };
}

Tensors just_step(Optimizer& optimizer, int /*step*/) {
  optimizer.step();
  return {};
}

Tensors clip_all(Optimizer& optimizer, int /*step*/) { return {optimizer.step({.clip_norm = 3.5}).grad_norm}; }

Tensors clip_groups(Optimizer& optimizer, int /*step*/) {
  return optimizer.step({.clip_norm = 2.5, .clip_per_group = true}).group_norms;
}

Tensors clip_first(Optimizer& optimizer, int /*step*/) {
  const Tensor norm = clip_grad_norm_(optimizer.parameters(), 3.5);
  optimizer.step();
  return {norm};
}

Tensors change_settings(Optimizer& optimizer, int step) {
  optimizer.set_lr(0.1 / step);
  optimizer.set_weight_decay(0.05 * step);
  return just_step(optimizer, step);
}

struct Case {
  Make make;
  Step step = just_step;
  bool gaps = true;  ///< The last tensor has no gradient at two of the steps.
};

const std::map<std::string, Case> cases = {
    {"SGD", {plain<SGD>()}},
    {"SGD momentum", {plain<SGD>({.lr = 0.1, .momentum = 0.9, .weight_decay = 0.05})}},
    {"SGD Nesterov", {plain<SGD>({.lr = 0.1, .momentum = 0.8, .weight_decay = 0.05, .nesterov = true})}},
    {"SGD groups", {grouped<SGD>({.lr = 0.1, .momentum = 0.9, .weight_decay = 0.2})}},
    {"SGD clipped", {grouped<SGD>({.lr = 0.1, .momentum = 0.9, .weight_decay = 0.2}), clip_all}},
    {"SGD clipped by group", {grouped<SGD>({.lr = 0.1, .momentum = 0.9}), clip_groups}},
    {"SGD clip_grad_norm_", {plain<SGD>({.lr = 0.1}), clip_first}},
    {"RMSprop", {plain<RMSprop>()}},
    {"RMSprop options",
     {grouped<RMSprop>({.lr = 0.02, .alpha = 0.9, .eps = 0.01, .weight_decay = 0.1, .momentum = 0.5, .centered = true}),
      clip_all}},
    {"Adam", {plain<Adam>()}},
    {"Adam options", {plain<Adam>({.lr = 0.05, .betas = {0.8, 0.95}, .eps = 0.01, .weight_decay = 0.1})}},
    {"AdamW", {plain<AdamW>()}},
    {"AdamW groups", {grouped<AdamW>({.lr = 0.05, .betas = {0.8, 0.95}, .eps = 0.01, .weight_decay = 0.2})}},
    {"AdamW clipped", {grouped<AdamW>({.lr = 0.05}), clip_all}},
    {"AdamW growing beta2", {plain<AdamW>({.lr = 0.05, .betas = {0.9, 0.5}, .beta2_growth = 0.8}), just_step, false}},
    {"AdamW changing settings", {plain<AdamW>(), change_settings}},
};

/// A row for each step: the weights after it, then any norms.
Tensor trajectory(const Case& run, DType dtype) {
  Tensors parameters;
  for (const Shape& shape : {Shape{3, 5}, Shape{19}, Shape{}}) {
    parameters.push_back(test::noise(shape, parameters.size(), dtype).requires_grad_());
  }
  const std::unique_ptr<Optimizer> optimizer = run.make(parameters);
  Tensors rows;
  for (int step = 1; step <= 8; ++step) {
    optimizer->zero_grad();
    const size_t count = run.gaps && (step == 1 || step == 4) ? 2 : 3;
    for (size_t i = 0; i < count; ++i) {
      const Tensor& p = parameters[i];
      p.set_grad(test::noise(p.shape(), 10 * static_cast<size_t>(step) + i, dtype) + p.detach() / 2);
    }
    const Tensors norms = run.step(*optimizer, step);
    Tensors row;
    for (const Tensor& parameter : parameters) row.push_back(parameter.detach().flatten());
    for (const Tensor& norm : norms) row.push_back(norm.flatten());
    rows.push_back(cat(row));
  }
  return stack(rows);
}

/// Two groups' rates at steps 0 to 12.
std::vector<double> rates(const Schedule& schedule) {
  SGD optimizer(groups({zeros({1}).requires_grad_(), zeros({1}).requires_grad_()}), {.lr = 0.5});
  LRScheduler scheduler(optimizer, schedule);
  std::vector<double> values;
  for (int step = 0; step <= 12; ++step) {
    values.insert(values.end(), {optimizer.lr(0), optimizer.lr(1)});
    scheduler.step();
  }
  return values;
}

}  // namespace

TEST_CASE("optimizers follow PyTorch's trajectories", "[device]") {
  const DType dtype = GENERATE(DType::f64, DType::f32);
  const double tolerance = dtype == DType::f64 ? 1e-13 : 1e-6;
  const StateDict expected = test::read_fixture("optim", "trajectory/");
  REQUIRE(test::names_in(cases) == test::names_in(expected));
  for (const auto& [name, run] : cases) {
    INFO(name << " in " << dtype);
    test::require_close(trajectory(run, dtype), expected.at(name), {.rtol = tolerance, .atol = tolerance});
  }
}

TEST_CASE("schedules give PyTorch's rates") {
  const std::map<std::string, Schedule> schedules = {
      {"constant", constant_schedule(0.5)},
      {"cosine", cosine_schedule(12)},
      {"linear", linear_schedule(8)},
      {"linear rising", linear_schedule(7, 0.2, 0.9)},
      {"step", step_schedule(5, 0.3)},
      {"warm-up", warmup_schedule(5)},
      {"warm-up then cosine", warmup_schedule(4, cosine_schedule(8))},
      {"linear then step", sequential_schedule(linear_schedule(5, 0.1, 1), 5, step_schedule(3))},
  };
  const StateDict expected = test::read_fixture("optim", "schedule/");
  REQUIRE(test::names_in(schedules) == test::names_in(expected));
  for (const auto& [name, schedule] : schedules) {
    INFO(name);
    test::require_close(expected.at(name), rates(schedule), {.atol = 1e-14});
  }
}

TEST_CASE("a cosine schedule stays at its end factor, where PyTorch's would rise again") {
  const Schedule schedule = cosine_schedule(6, 0.2);
  CHECK(schedule(2) == Approx(0.8));
  CHECK(schedule(6) == Approx(0.2));
  CHECK(schedule(9) == Approx(0.2));
}

}  // namespace optimizers_parity
