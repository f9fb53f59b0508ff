// What a Trainer's schedule and weight average start from.
#include "autograd/ops.h"
#include "nn/linear.h"
#include "optim/combined.h"
#include "optim/sgd.h"
#include "tests/support/tensors.h"
#include "tools/trainer/trainer.h"

namespace trainer_start_test {

using namespace tessera;

namespace {

/// One weight, which starts at 0 and always has a gradient of 1. Each step therefore takes its rate off the weight.
struct Slope {
  explicit Slope(double lr = 1) : optimizer(model.parameters(), {.lr = lr}) {
    model.to(test::device());
    set(0);
  }

  void set(double value) { model.load_state_dict({{"weight", full({1, 1}, value)}}); }
  double weight() const { return model.weight.item<double>(); }
  train::Trainer trainer(const train::TrainerOptions& options) {
    return {model, optimizer, {.loss = [](const Tensor& y, const data::Batch&) { return y.mean(); }}, options};
  }
  /// How far the weight falls.
  double fit(train::Trainer&& trainer) { return fit(trainer); }
  double fit(train::Trainer& trainer) {
    const double before = weight();
    trainer.fit(loader);
    return before - weight();
  }

  nn::Linear model{1, 1, {.bias = false}};
  optim::SGD optimizer;
  data::DataLoader loader{data::TensorDataset({ones({1, 1})})};
};

/// Factors of 1 and 0.5, which leave the rate at 0.
train::TrainerOptions two_steps(const std::filesystem::path& folder = {}) {
  return {.steps = 2, .schedule = optim::linear_schedule(2), .checkpoints = {.folder = folder}};
}

double average_of(const train::Trainer& trainer) { return trainer.average()->state_dict().at("weight").item<double>(); }

}  // namespace

TEST_CASE("Trainer: a schedule starts from the rate that the user last set", "[device]") {
  Slope slope;
  SECTION("after another Trainer") {
    CHECK(slope.fit(slope.trainer(two_steps())) == 1.5);
    CHECK(slope.fit(slope.trainer(two_steps())) == 1.5);
    slope.optimizer.set_lr(4);
    CHECK(slope.fit(slope.trainer(two_steps())) == 6);
    slope.optimizer.set_lr(0);  // As the schedule has left it.
    CHECK(slope.fit(slope.trainer(two_steps())) == 0);
  }
  SECTION("when both Trainers are made first") {
    train::Trainer first = slope.trainer(two_steps());
    train::Trainer second = slope.trainer({.steps = 2, .schedule = optim::linear_schedule(2, 0.25, 0.75)});
    CHECK(slope.fit(first) == 1.5);
    CHECK(slope.fit(second) == 0.75);
  }
  SECTION("when the rate is set after the Trainer is made") {
    train::Trainer trainer = slope.trainer(two_steps());
    slope.optimizer.set_lr(4);
    CHECK(slope.fit(trainer) == 6);
  }
}

TEST_CASE("Trainer: a rate that a callback sets for one step does not outlast a pause", "[device]") {
  Slope slope;
  train::Trainer trainer = slope.trainer({.steps = 4, .schedule = optim::linear_schedule(4)});
  struct Freezer : train::Callback {
    void on_update(int64_t step) override {
      if (step == 1) optimizer->set_lr(0);
      if (step == 2) trainer->stop();
    }
    optim::Optimizer* optimizer = nullptr;
    train::Trainer* trainer = nullptr;
  } freezer;
  freezer.optimizer = &slope.optimizer;
  freezer.trainer = &trainer;
  trainer.add_callback(freezer);
  CHECK(slope.fit(trainer) == 1);
  SECTION("so the schedule carries on") { CHECK(slope.fit(trainer) == 0.5 + 0.25); }
  SECTION("but one that is set in the pause does") {
    slope.optimizer.set_lr(4);
    CHECK(slope.fit(trainer) == 2 + 1);
  }
}

TEST_CASE("Trainer: the rate that the user set outlasts a save and a load", "[device]") {
  const test::TempDir temp;
  Slope saved;
  saved.fit(saved.trainer(two_steps(temp.path())));
  Slope slope(8);
  SECTION("a resume") { slope.trainer(two_steps(temp.path())).resume(); }
  SECTION("a checkpoint's optimizer alone") {
    dist::Checkpointer(temp.path()).add("model", slope.model).add("optimizer", slope.optimizer).load_latest();
  }
  SECTION("a state dict") { slope.optimizer.load_state_dict(saved.optimizer.state_dict()); }
  SECTION("the first release's state dicts, of which only the scheduler's has it") {
    optim::LRScheduler scheduler(slope.optimizer, optim::linear_schedule(2));
    slope.optimizer.load_state_dict({{"param_groups.0.lr", full({}, 0.0)},
                                     {"param_groups.0.weight_decay", full({}, 0.0)},
                                     {"state_counts", tensor({0})}});
    scheduler.load_state_dict({{"step", full({}, 2)}, {"base_lrs", tensor({1.0})}});
  }
  CHECK(slope.optimizer.lr() == 0);
  CHECK(slope.fit(slope.trainer(two_steps())) == 1.5);
}

TEST_CASE("A scheduler on combined optimizers starts from the rates that the parts were given") {
  const auto part = std::make_shared<optim::SGD>(std::vector{zeros({1}).requires_grad_()}, optim::SGDOptions{.lr = 2});
  const optim::LRScheduler earlier(*part, optim::constant_schedule(0.25));
  optim::Combined combined({part});
  const optim::LRScheduler scheduler(combined, optim::constant_schedule(0.5));
  CHECK(combined.lr() == 1);
}

TEST_CASE("Trainer: the average starts from weights that are loaded before the first step", "[device]") {
  const test::TempDir temp;
  const train::TrainerOptions options{.steps = 1, .average_decay = 0.75, .checkpoints = {.folder = temp.path()}};
  Slope slope;
  train::Trainer trainer = slope.trainer(options);
  SECTION("loaded") {
    REQUIRE_FALSE(trainer.resume());
    slope.set(100);
    slope.fit(trainer);
    CHECK(average_of(trainer) == 99.75);
  }
  SECTION("edited in place, after the average was looked at") {
    slope.set(50);
    CHECK(average_of(trainer) == 50);
    slope.model.weight.detach().fill_(100);
    slope.fit(trainer);
    CHECK(average_of(trainer) == 99.75);
  }
  SECTION("unless the average itself is loaded") {
    trainer.average()->load_state_dict({{"weight", full({1, 1}, 7.0)}});
    slope.set(100);
    slope.fit(trainer);
    CHECK(average_of(trainer) == 0.75 * 7 + 0.25 * 99);
  }
  SECTION("or resumed") {
    slope.fit(trainer);
    Slope later;
    train::Trainer longer = later.trainer({.steps = 2, .average_decay = 0.75, .checkpoints = options.checkpoints});
    longer.resume();
    later.fit(longer);
    CHECK(average_of(longer) == 0.75 * -0.25 + 0.25 * -2);
  }
}

TEST_CASE("Trainer: a schedule that was loaded through the checkpointer carries on from its own step", "[device]") {
  const test::TempDir folder;
  const train::TrainerOptions one_step{
      .steps = 1, .schedule = optim::linear_schedule(2), .checkpoints = {.folder = folder.path()}};
  Slope slope;
  CHECK(slope.fit(slope.trainer(one_step)) == 1);
  Slope later;
  train::Trainer trainer = later.trainer(one_step);
  REQUIRE(trainer.checkpointer()->load_latest().has_value());
  CHECK(later.fit(trainer) == 0.5);
}

}  // namespace trainer_start_test
