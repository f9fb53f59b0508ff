// How a Trainer's run ends when something goes wrong, and which checkpoint is its best.

#include <cmath>
#include <csignal>
#include <stdexcept>

#include "autograd/ops.h"
#include "nn/containers.h"
#include "nn/linear.h"
#include "optim/sgd.h"
#include "tests/distributed/ranks.h"
#include "tools/trainer/trainer.h"

namespace trainer_ending_test {

using namespace tessera;
using data::Batch;
namespace fs = std::filesystem;

namespace {

struct Mishap : std::runtime_error {
  Mishap() : std::runtime_error("a mishap") {}
};

/// Sample i is the same on every rank. Reading the `damaged` one throws.
struct Samples : data::Dataset {
  explicit Samples(int64_t damaged_index) : damaged(damaged_index) {}
  int64_t size() const override { return 24; }
  data::Sample get(int64_t index) const override {
    if (index == damaged) throw Mishap();
    const Tensor x = sin(arange(4, {.dtype = DType::f64}) + static_cast<double>(index));
    return {x, x * x};
  }

  int64_t damaged;
};

struct Thrower : train::Callback {
  void on_update(int64_t step) override { throw_at("on_update", step); }
  void on_step(const train::StepReport& report) override { throw_at("on_step", report.step); }
  void on_evaluation(const train::Evaluation& evaluation) override { throw_at("on_evaluation", evaluation.step); }
  void throw_at(const std::string& name, int64_t step) const {
    if (name == event && step == 3) throw Mishap();
  }

  std::string event;
};

/// Six steps of four samples, scored after the third. What `failing` names throws once three steps are taken.
struct Run {
  Run(const dist::Mesh& mesh, const fs::path& folder, const std::string& failing)
      : parallel(spread(model, mesh)),
        optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.9}),
        train_batches(Samples(failing == "training set" ? 15 : -1), batching(mesh)),
        test_batches(Samples(failing == "test set" ? 7 : -1), batching(mesh)),
        trainer(parallel, optimizer, task(mesh, failing),
                {.steps = 6,
                 .precision = train::Precision::fp64,
                 .eval_every = 3,
                 .report_every = 1,
                 .average_decay = 0.5,
                 .checkpoints = {.folder = folder, .every = 0, .best_metric = "loss"}}) {
    thrower.event = is_last(mesh) ? failing : "";
    trainer.add_callback(thrower);
  }

  static bool is_last(const dist::Mesh& mesh) { return mesh.all().rank() + 1 == mesh.all().size(); }

  static dist::Parallel spread(nn::Sequential& model, const dist::Mesh& mesh) {
    manual_seed(1);
    model.append<nn::Linear>(4, 4);
    model.append<nn::Linear>(4, 4);
    model.to(DType::f64);
    return dist::parallelize(model, mesh, {.zero_stage = mesh.data().size() > 1 ? 3 : 0, .whole_tensor_size = 0});
  }

  static data::DataLoaderOptions batching(const dist::Mesh& mesh) {
    return {.batch_size = 4, .shard = {mesh.data().rank(), mesh.data().size()}};
  }

  train::Task task(const dist::Mesh& mesh, const std::string& failing) {
    const auto loss = [](const Tensor& output, const Batch& batch) { return mse_loss(output, batch[1]); };
    const auto metric = [=, this, throws = is_last(mesh)](const Tensor& output, const Batch& batch) {
      // The weights are scored on six batches, and then their average.
      if (batch.step == 0 && batch.first_sample + batch.size() == 4) ++evaluations;
      if (throws && (failing == "metric" || (failing == "average's metric" && evaluations == 2))) throw Mishap();
      return loss(output, batch);
    };
    const bool loss_throws = failing == "loss" || (failing == "one rank's loss" && is_last(mesh));
    const auto training_loss = [=](const Tensor& output, const Batch& batch) {
      if (loss_throws && batch.step == 3) throw Mishap();
      return loss(output, batch);
    };
    return {.loss = training_loss, .metrics = {{"own", metric}}, .test_loss = loss};
  }

  void fit() { trainer.fit(train_batches, test_batches); }

  nn::Sequential model;
  dist::Parallel parallel;
  optim::SGD optimizer;
  data::DataLoader train_batches;
  data::DataLoader test_batches;
  Thrower thrower;
  int evaluations = 0;
  train::Trainer trainer;
};

std::string failure_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "none";
}

void require_steps_survive(const dist::MeshOptions& shape, const std::string& failing) {
  const test::TempDir dir;
  INFO(failing << " on data " << shape.data << ", pipeline " << shape.pipeline);
  test::on_ranks(shape.data * shape.pipeline, [&](dist::ProcessGroup& group) {
    const fs::path folder = test::shared_path(group, dir.path());
    const dist::Mesh mesh(group, shape);
    {
      Run broken(mesh, folder, failing);
      const std::string message = failure_of([&] { broken.fit(); });
      test::expect(message.ends_with("a mishap"), message);
      RANK_REQUIRE(dist::list_checkpoints(folder).size() == 1);
    }
    Run resumed(mesh, folder, "");
    RANK_REQUIRE(resumed.trainer.resume().value().step == 3);
    resumed.fit();
    Run alone({}, {}, "");
    alone.fit();
    for (const auto& [name, weights] : resumed.model.state_dict()) {
      test::expect_match(weights, alone.model.state_dict().at(name), 1e-12, name);
    }
    // The evaluation that failed is made up for.
    RANK_REQUIRE(dist::list_checkpoints(folder).back().score.has_value());
    group.barrier();
  });
}

/// y = w x, from w = 0.
struct Line : nn::Module {
  Line() { to(test::device()); }
  Tensor forward(const Tensor& x) override { return x * w; }
  Tensor w = parameter("w", zeros({1}));
};

data::DataLoader ones_to(double target) {
  return data::DataLoader(data::TensorDataset({ones({1}), full({1}, target)}));
}

Tensor squared_error(const Tensor& output, const Batch& batch) { return mse_loss(output, batch[1]); }

/// w moves halfway to 8 in each step, so it is 4, 6, 7 and 7.5, and the test target of 6 is met in step 2. With a decay
/// of 0.5 its average is 2, 4, 5.5 and 6.5. Returns the steps whose checkpoints are kept.
std::vector<int64_t> kept_steps(train::CheckpointOptions options, double test_target = 6) {
  const test::TempDir dir;
  options.folder = dir.path();
  options.keep_last = 1;
  Line model;
  optim::SGD optimizer(model.parameters(), {.lr = 0.25});
  data::DataLoader train_batches = ones_to(8);
  data::DataLoader test_batches = ones_to(test_target);
  train::Trainer trainer(model, optimizer,
                         {.loss = squared_error, .metrics = {{"mse", squared_error}, {"aux_loss", squared_error}}},
                         {.steps = 4, .eval_every = 1, .average_decay = 0.5, .checkpoints = options});
  try {
    trainer.fit(train_batches, test_batches);
  } catch (const Error&) {
    CHECK(trainer.step() == 0);
    throw;
  }
  std::vector<int64_t> steps;
  for (const dist::CheckpointInfo& kept : dist::list_checkpoints(dir.path())) steps.push_back(kept.step);
  return steps;
}

}  // namespace

TEST_CASE("Trainer: one rank's failing dataset, callback or metric loses no steps", "[ranks][heavy]") {
  const std::string failing =
      GENERATE("training set", "test set", "on_update", "on_step", "on_evaluation", "metric", "average's metric");
  for (const dist::MeshOptions shape : {dist::MeshOptions{.data = 1}, {.data = 2}, {.data = 2, .pipeline = 2}}) {
    require_steps_survive(shape, failing);
  }
}

TEST_CASE("Trainer: a loss function that throws on every rank loses no steps", "[ranks]") {
  require_steps_survive({.data = 1}, "loss");
  if (test::device().is_cpu()) require_steps_survive({.data = 2}, "loss");
}

TEST_CASE("Trainer: a loss function that throws on one CPU rank loses no steps", "[ranks]") {
  if (!test::device().is_cpu()) SKIP("GPU ranks do not wait for each other before the update");
  for (const dist::MeshOptions shape : {dist::MeshOptions{.data = 2}, {.data = 2, .pipeline = 2}}) {
    require_steps_survive(shape, "one rank's loss");
  }
}

TEST_CASE("Trainer: a bad label in one rank's samples loses no steps") {
  const bool is_in_test_set = GENERATE(false, true);
  const test::TempDir dir;
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    manual_seed(1);
    nn::Linear model(2, 3);
    dist::Parallel parallel = dist::parallelize(model, dist::Mesh(group));
    optim::SGD optimizer(model.parameters(), {.lr = 0.1});
    const auto batches = [&](bool has_bad_label) {
      const Tensor labels = tensor({0, 1, 2, 0, 1, 2, 0, 1, 2, 0, 1, has_bad_label ? 3 : 2});
      return data::DataLoader(data::TensorDataset({ones({12, 2}), labels}),
                              {.batch_size = 4, .shard = {group.rank(), 2}});
    };
    data::DataLoader train_batches = batches(!is_in_test_set);
    data::DataLoader test_batches = batches(is_in_test_set);
    train::Trainer trainer(parallel, optimizer, train::classification(),
                           {.steps = 3, .micro_batch_size = 1, .checkpoints = {.folder = dir.path()}});
    RANK_REQUIRE_ERROR(trainer.fit(train_batches, test_batches), "cross_entropy");
    const std::vector<dist::CheckpointInfo> saved = dist::list_checkpoints(dir.path());
    RANK_REQUIRE(saved.size() == 1 && saved[0].step == (is_in_test_set ? 3 : 2));
  });
}

TEST_CASE("Trainer: a model that throws on one rank ends the job with its message", "[.slow]") {
  const auto fit = [](dist::ProcessGroup& group) {
    Run run(dist::Mesh(group), {}, "");
    if (group.rank() == 1) run.model.register_forward_pre_hook([](auto&&...) { throw Mishap(); });
    run.fit();
  };
  REQUIRE_ERROR(test::on_ranks(2, fit), "rank 1 failed: a mishap");
}

TEST_CASE("Trainer: the rank that failed throws its own exception, and the others name it", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    Run run(dist::Mesh(group), {}, "on_step");
    if (group.rank() == 0) return RANK_REQUIRE_ERROR(run.fit(), "rank 1 stopped the run: a mishap");
    try {
      run.fit();
    } catch (const Mishap&) {
      return;
    }
    test::expect(false, "fit throws the callback's exception");
  });
}

TEST_CASE("A scheduler's warning may repeat and be followed by SIGTERM, and a program's own handler stays") {
  const auto usual = std::signal(SIGUSR1, SIG_DFL);
  const auto own = std::signal(SIGUSR2, [](int) {});
  {
    const dist::InterruptGuard guard;
    std::raise(SIGUSR2);
    CHECK(guard.received() == 0);
    std::raise(SIGUSR1);
    std::raise(SIGUSR1);
    CHECK(guard.received() == SIGUSR1);
    std::raise(SIGTERM);
    CHECK(guard.received() == SIGTERM);
  }
  CHECK(std::signal(SIGUSR1, usual) == SIG_DFL);
  std::signal(SIGUSR2, own);
}

TEST_CASE("Trainer: the best checkpoint has the lowest loss, or follows higher_is_better", "[device]") {
  using Steps = std::vector<int64_t>;
  CHECK(kept_steps({.best_metric = "loss"}) == Steps{2, 4});
  CHECK(kept_steps({.best_metric = "aux_loss"}) == Steps{2, 4});
  CHECK(kept_steps({.best_metric = "average_loss"}, 5.5) == Steps{3, 4});
  CHECK(kept_steps({.best_metric = "mse"}) == Steps{1, 4});
  CHECK(kept_steps({.best_metric = "mse", .higher_is_better = false}) == Steps{2, 4});
  // The task has no top1, which is only the default.
  CHECK(kept_steps({}) == Steps{4});
}

TEST_CASE("Trainer: after a resume with another best metric, only that metric's scores are compared") {
  const test::TempDir dir;
  const auto fit = [&](int64_t steps, const std::string& best_metric) {
    Line model;
    optim::SGD optimizer(model.parameters(), {.lr = 0.25});
    data::DataLoader train_batches = ones_to(8);
    data::DataLoader test_batches = ones_to(6);
    const auto tiny = [](const Tensor& output, const Batch& batch) { return squared_error(output, batch) / 1000; };
    train::Trainer trainer(model, optimizer, {.loss = squared_error, .metrics = {{"tiny_loss", tiny}}},
                           {.steps = steps,
                            .eval_every = 1,
                            .checkpoints = {.folder = dir.path(), .keep_last = 1, .best_metric = best_metric}});
    trainer.resume();
    trainer.fit(train_batches, test_batches);
    return dist::list_checkpoints(dir.path()).front();
  };
  // The losses are 4, 0, 1, 2.25 and so on upwards.
  CHECK(fit(2, "tiny_loss").step == 2);
  // The task has no top1, so there is no new best to give way to.
  CHECK(fit(3, "top1").step == 2);
  // The step that is resumed is scored first.
  CHECK(fit(6, "loss").score == 1);
  CHECK(fit(7, "loss").step == 3);
}

TEST_CASE("Trainer: an unknown best metric is refused before the first step") {
  REQUIRE_INPUT_ERROR(kept_steps({.best_metric = "val_loss"}), "'val_loss'", "loss, mse, aux_loss, average_loss");
}

TEST_CASE("Trainer: weights that the last update ruins are not saved, and a mask is no ruin", "[device]") {
  const test::TempDir dir;
  const auto fit = [&](nn::Module& model, double lr) {
    optim::SGD optimizer(model.parameters(), {.lr = lr});
    data::DataLoader loader = ones_to(1e10);
    train::Trainer(model, optimizer, {.loss = squared_error}, {.steps = 1, .checkpoints = {.folder = dir.path()}})
        .fit(loader);
  };
  Line ruined;
  REQUIRE_ERROR(fit(ruined, 1e30), "not finite after step 1", "'w'");
  CHECK(dist::list_checkpoints(dir.path()).empty());

  struct Masked : Line {
    Tensor mask = parameter("mask", full({1}, -HUGE_VAL, {.device = test::device()}));
  } masked;
  fit(masked, 0.1);
  CHECK(dist::list_checkpoints(dir.path()).size() == 1);
}

}  // namespace trainer_ending_test
