// The Trainer in graph mode against itself in eager mode: over many epochs, and with evaluation.

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "core/memory.h"
#include "distributed/parallel/parallel_state.h"
#include "nn/containers.h"
#include "nn/linear.h"
#include "nn/normalization.h"
#include "optim/schedule.h"
#include "optim/sgd.h"
#include "tests/distributed/random_layouts.h"
#include "tests/distributed/ranks.h"
#include "tests/support/graphs.h"
#include "tools/trainer/forward.h"
#include "tools/trainer/trainer.h"

namespace trainer_graph_test {

using namespace tessera;
using data::Batch;
using train::Mode;

namespace {

struct Lambda : nn::Module {
  explicit Lambda(std::function<Tensor(const Tensor&)> given) : function(std::move(given)) {}
  Tensor forward(const Tensor& input) override { return function(input); }

  std::function<Tensor(const Tensor&)> function;
};

struct Run : train::Callback {
  void on_step(const train::StepReport& report) override { numbers.push_back(report.loss); }
  void on_evaluation(const train::Evaluation& evaluation) override {
    numbers.push_back(evaluation.loss);
    for (const auto& [name, value] : evaluation.metrics) numbers.push_back(value);
    bytes.push_back(memory_stats(device).allocated_bytes);
    if (after_evaluation) after_evaluation();
  }

  /// Hooks do not run in a replay. This one passes for the library's, as a user's would keep evaluation eager.
  void count_calls(nn::ModuleBase& module, const dist::Parallel& parallel) {
    ++detail::ParallelAccess::state(parallel).own_forward_hooks;
    module.register_forward_pre_hook([this](const nn::ModuleBase& called, std::vector<Tensor>&) {
      ++(called.is_training() ? training_calls : scoring_calls);
    });
  }

  Device device = test::device();
  std::function<void()> after_evaluation;
  std::function<Tensor(const Tensor&)> last_layer = std::identity();
  std::vector<double> numbers;
  std::vector<int64_t> bytes;  ///< After each evaluation.
  int64_t training_calls = 0;
  int64_t scoring_calls = 0;
};

void expect_as_eager(const Run& graphed, const Run& eager, double bound = 1e-4) {
  const std::string problem = test::graph_mismatch(from_vector(graphed.numbers), from_vector(eager.numbers), bound);
  test::expect(problem.empty(), problem);
}

constexpr int64_t epochs = 18;
constexpr int64_t batches = 4;  ///< In training and in evaluation. The last is short.
/// The short batch comes once in an epoch. It is recorded twice and replayed once before a GPU captures it.
constexpr int64_t settled_epoch = 3;

/// Scores the weights and their average after each epoch.
void fit(Run& run, Mode mode, const train::Task& task, const dist::ProcessGroup& group = {}) {
  manual_seed(5);
  if (group.size() > 1) run.device = group.device();
  nn::Sequential model;
  model.append<nn::Linear>(6, 16);
  model.append<nn::BatchNorm>(16);
  model.append<nn::Linear>(16, 8);
  model.append<Lambda>([&](const Tensor& logits) {
    ++(model.is_training() ? run.training_calls : run.scoring_calls);
    return run.last_layer(logits);
  });
  model.to(run.device);
  dist::Parallel parallel = dist::parallelize(model, group.size() > 1 ? dist::Mesh(group) : dist::Mesh());
  optim::SGD optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.9});
  const auto loader = [&](int64_t samples) {
    return data::DataLoader(data::TensorDataset({randn({samples, 6}), randint(0, 8, {samples})}),
                            {.batch_size = 10, .shard = {group.rank(), group.size()}});
  };
  data::DataLoader train_batches = loader(36);
  data::DataLoader test_batches = loader(31);
  train::Trainer trainer(
      parallel, optimizer, task,
      {.epochs = epochs, .eval_every = batches, .average_decay = 0.9, .mode = mode, .graph = {.check_every = 0}});
  trainer.add_callback(run);
  trainer.fit(train_batches, test_batches);
}

void fit(Run& run, Mode mode, const test::combinations::Combination& drawn, const dist::ProcessGroup& group) {
  run.device = group.device();
  const auto model = make_model(drawn, group.device());
  const dist::Mesh mesh(group, drawn.mesh);
  dist::Parallel parallel = dist::parallelize(*model, mesh, drawn.parallel);
  for (const auto& [name, block] : model->get_submodule("blocks").named_children()) run.count_calls(*block, parallel);
  const auto optimizer = make_optimizer(drawn, *model);
  // The last batch has one sample, so some ranks get none.
  const Batch samples = global_batch(drawn, 10);
  const auto repeated = [](const Tensor& whole) { return cat({whole, whole.flip(0), whole.narrow(0, 0, 1)}); };
  data::DataLoader loader(data::TensorDataset({repeated(samples[0]), repeated(samples[1])}),
                          {.batch_size = drawn.batch_size, .shard = {mesh.data().rank(), mesh.data().size()}});
  // Each rank checks at another time, so some replay while others record.
  train::Trainer trainer(parallel, *optimizer, train::classification(),
                         {.epochs = 3,
                          .micro_batch_size = drawn.micro_batch_size,
                          .precision = trainer_precision(drawn.precision),
                          .half_weights = has_half_weights(drawn.precision),
                          .loss_scaler = {.init_scale = 64},
                          .recompute = drawn.recomputes,
                          .eval_every = 3,
                          .average_decay = 0.5,
                          .mode = mode,
                          .graph = {.check_every = 2 + group.rank()}});
  trainer.add_callback(run);
  trainer.fit(loader, loader);
}

void check_combination(uint64_t seed) {
  test::combinations::Combination drawn = test::combinations::draw(seed);
  drawn.parallel.offload = false;
  INFO(describe(drawn));
  test::on_ranks(drawn.ranks(), [&](dist::ProcessGroup& group) {
    Run eager;
    Run graphed;
    fit(eager, Mode::eager, drawn, group);
    fit(graphed, Mode::graph, drawn, group);
    expect_as_eager(graphed, eager, drawn.precision.bounds.update);
    RANK_REQUIRE(eager.scoring_calls == 0 || graphed.scoring_calls < eager.scoring_calls);
  });
}

}  // namespace

TEST_CASE("Trainer: in graph mode later epochs and evaluations are replayed, and take no more memory", "[ranks]") {
  test::on_ranks(GENERATE(1, 2), [](dist::ProcessGroup& group) {
    Run eager;
    Run graphed;
    fit(eager, Mode::eager, train::classification(), group);
    fit(graphed, Mode::graph, train::classification(), group);
    expect_as_eager(graphed, eager);
    RANK_REQUIRE(eager.training_calls == epochs * batches && eager.scoring_calls == 2 * epochs * batches);
    // Both shapes run once in each epoch and each evaluation. So does the first batch after training, which differs.
    RANK_REQUIRE(graphed.training_calls <= 2 * epochs + 4);
    RANK_REQUIRE(graphed.scoring_calls <= 5 * epochs + 4);
    RANK_REQUIRE(graphed.bytes.back() == graphed.bytes[settled_epoch]);
  });
}

TEST_CASE("Trainer: in graph mode a task may read the epoch, and a value that changes between evaluations",
          "[device]") {
  const auto fit_in = [](Run& run, Mode mode) {
    int evaluations = 0;
    run.after_evaluation = [&] { ++evaluations; };
    const auto loss = [](const Tensor& logits, const Batch& batch) {
      return cross_entropy(logits, batch[1], {.label_smoothing = batch.epoch < 7 ? 0.3 : 0});
    };
    const auto above = [&](const Tensor& logits, const Batch&) {
      return (logits > (evaluations < 11 ? 0 : 1)).to(DType::f32).mean();
    };
    fit(run, mode, {.loss = loss, .metrics = {{"above", above}}});
  };
  Run eager;
  Run graphed;
  fit_in(eager, Mode::eager);
  fit_in(graphed, Mode::graph);
  expect_as_eager(graphed, eager);
  // Both shapes run once in each epoch. The start and the change take a few calls more.
  CHECK(graphed.training_calls <= 2 * epochs + 4);
  CHECK(graphed.scoring_calls == eager.scoring_calls);
  CHECK(graphed.bytes.back() == graphed.bytes[settled_epoch]);
}

TEST_CASE("Trainer: in graph mode a model's field may change between epochs", "[device]") {
  const auto fit_in = [](Run& run, Mode mode) {
    double factor = 1;
    run.after_evaluation = [&] { factor *= run.bytes.size() % 3 == 0 ? 0.5 : 1; };
    run.last_layer = [&](const Tensor& logits) { return logits * factor; };
    fit(run, mode, train::classification());
  };
  Run eager;
  Run graphed;
  fit_in(eager, Mode::eager);
  fit_in(graphed, Mode::graph);
  expect_as_eager(graphed, eager);
  CHECK(graphed.training_calls < eager.training_calls);
  CHECK(graphed.scoring_calls < eager.scoring_calls);
  CHECK(graphed.bytes.back() == graphed.bytes[2]);
}

TEST_CASE("Trainer: in graph mode a user's functions and hooks see every batch of an evaluation", "[device]") {
  const std::string collector =
      GENERATE("metric", "test_loss", "loss_terms", "forward", "test_forward", "pre_hook", "hook", "around_hook");
  INFO(collector);
  const auto collect_in = [&](Mode mode) {
    manual_seed(5);
    nn::Sequential model;
    nn::Linear& layer = model.append<nn::Linear>(6, 8);
    model.to(test::device());
    std::vector<Tensor> kept;
    const auto keep = [&](const Tensor& inputs) {
      if (!model.is_training()) kept.push_back(inputs);
      return inputs;
    };
    const auto loss = [&](const Tensor& logits, const Batch& batch) {
      keep(batch[0]);
      return cross_entropy(logits, batch[1]);
    };
    const auto forward = [&](const Batch& batch) { return model(keep(batch[0])); };
    train::Task task = train::classification();
    if (collector == "metric") task.metrics.emplace_back("own", loss);
    if (collector == "test_loss") task.test_loss = loss;
    if (collector == "loss_terms") task.loss_terms = [&](const Batch& batch) { return abs(keep(batch[0])).sum(); };
    if (collector == "forward") task.forward = forward;
    if (collector == "test_forward") task.test_forward = forward;
    optim::SGD optimizer(model.parameters(), {.lr = 0.1});
    train::Trainer trainer(model, optimizer, task, {.steps = 2, .eval_every = 1, .mode = mode});
    if (collector == "pre_hook") layer.register_forward_pre_hook([&](auto&, auto& inputs) { keep(inputs[0]); });
    if (collector == "hook") layer.register_forward_hook([&](auto&, auto& inputs, auto&) { keep(inputs[0]); });
    if (collector == "around_hook")
      layer.register_around_hook([&](auto& inputs, auto& inner) { return inner({keep(inputs[0])}); });
    data::DataLoader loader(data::TensorDataset({randn({16, 6}), randint(0, 8, {16})}), {.batch_size = 2});
    trainer.fit(loader, loader);
    return cat(kept).to_vector<double>();
  };
  CHECK(collect_in(Mode::graph) == collect_in(Mode::eager));
}

TEST_CASE("Trainer: in graph mode the program's test-time views are replayed", "[device]") {
  int64_t views = 0;
  nn::Sequential model;
  model.append<Lambda>([&](const Tensor& images) {
    views += model.is_training() ? 0 : 1;
    return images.flatten(1);
  });
  model.append<nn::Linear>(4, 8);
  model.to(test::device());
  optim::SGD optimizer(model.parameters(), {.lr = 0.1});
  train::Task task = train::classification();
  task.test_forward = detail::MeanOverViews{&model, train::TestViews::mirrored};
  data::DataLoader loader(data::TensorDataset({randn({16, 1, 2, 2}), randint(0, 8, {16})}), {.batch_size = 2});
  train::Trainer(model, optimizer, task, {.steps = 1, .mode = Mode::graph}).fit(loader, loader);
  // Two views each of the first two batches of eight.
  CHECK(views == 4);
}

TEST_CASE("Trainer: in graph mode an evaluation that cannot be replayed runs eagerly", "[ranks]") {
  const bool keeps = GENERATE(false, true);
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    std::vector<Tensor> kept;
    Run eager;
    Run graphed;
    // Only on one rank, so the other replays beside it.
    eager.last_layer = graphed.last_layer = [&](const Tensor& logits) {
      if (group.rank() == 1 || is_grad_enabled()) return logits;
      return keeps ? kept.emplace_back(logits) : logits * (logits.sum().item<double>() > 0 ? 1 : 2);
    };
    fit(eager, Mode::eager, train::classification(), group);
    fit(graphed, Mode::graph, train::classification(), group);
    expect_as_eager(graphed, eager);
    RANK_REQUIRE(group.rank() == 0 || graphed.scoring_calls <= eager.scoring_calls - 2 * epochs);
    RANK_REQUIRE(group.rank() == 1 || !keeps || std::ssize(kept) == 2 * eager.scoring_calls);
  });
}

TEST_CASE("graph: a step's scheduler and collective may depend on the epoch", "[ranks]") {
  test::on_ranks(2, [](dist::ProcessGroup& group) {
    const auto run = [&](bool is_graphed) {
      const Tensor weight = zeros({1}, {.device = group.device()}).requires_grad_();
      optim::SGD optimizer(std::vector{weight}, {.lr = 1});
      optim::LRScheduler warm(optimizer, optim::constant_schedule(1));
      optim::LRScheduler decay(optimizer, optim::step_schedule(1, 0.5));
      const auto function = [&](const Batch& batch) {
        const Tensor input = batch[0] + group.rank();
        group.all_reduce(input, batch.epoch % 2 == 0 ? dist::ReduceOp::sum : dist::ReduceOp::max).wait();
        optimizer.zero_grad();
        (weight * input).sum().backward();
        optimizer.step();
        (batch.epoch < 1 ? warm : decay).step();
        return weight.detach().clone();
      };
      auto step = graph(function, {.check_every = 0});
      std::vector<double> weights;
      // An earlier epoch may come back.
      for (const int epoch : {0, 1, 2, 0}) {
        const int64_t replays = step.stats().replays;
        for (int call = 0; call < 5; ++call) {
          const Batch batch{.tensors = {ones_like(weight)}, .epoch = epoch};
          weights.push_back((is_graphed ? step(batch) : function(batch)).item<double>());
        }
        // Once there is a plan, only the first call of an epoch runs the function.
        RANK_REQUIRE(!is_graphed || replays == 0 || step.stats().replays == replays + 4);
      }
      RANK_REQUIRE(!is_graphed || step.stats().replays > 3 * 4);
      RANK_REQUIRE(warm.current_step() == 10 && decay.current_step() == 10);
      return weights;
    };
    RANK_REQUIRE(run(true) == run(false));
  });
}

TEST_CASE("Trainer: random combinations of distributed features train and score alike in both modes",
          "[ranks][heavy]") {
  check_combination(GENERATE(range(0, 8)));
}

TEST_CASE("Trainer: 100 more random combinations train and score alike in both modes", "[.slow]") {
  check_combination(GENERATE(range(1000, 1100)));
}

}  // namespace trainer_graph_test
