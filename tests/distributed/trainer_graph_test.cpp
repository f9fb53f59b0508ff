// The Trainer in graph mode against itself in eager mode: over many epochs, and with evaluation.

#include "autograd/ops.h"
#include "core/memory.h"

#include "nn/containers.h"
#include "nn/linear.h"
#include "nn/normalization.h"
#include "optim/sgd.h"
#include "tests/distributed/random_layouts.h"
#include "tests/distributed/ranks.h"
#include "tests/support/graphs.h"
#include "tools/trainer/trainer.h"

using namespace tessera;
using data::Batch;
using train::Mode;

namespace {

struct Run : train::Callback {
  void on_step(const train::StepReport& report) override { numbers.push_back(report.loss); }
  void on_evaluation(const train::Evaluation& evaluation) override {
    numbers.push_back(evaluation.loss);
    for (const auto& [name, value] : evaluation.metrics) numbers.push_back(value);
    bytes.push_back(memory_stats(device).allocated_bytes);
    if (after_evaluation) after_evaluation();
  }

  /// Hooks do not run in a replay.
  void count_calls(nn::ModuleBase& module) {
    module.register_forward_pre_hook([this](const nn::ModuleBase& called, std::vector<Tensor>&) {
      ++(called.is_training() ? training_calls : scoring_calls);
    });
  }

  Device device = test::device();
  std::function<void()> after_evaluation;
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
  run.count_calls(model.append<nn::Linear>(6, 16));
  model.append<nn::BatchNorm>(16);
  model.append<nn::Linear>(16, 8);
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

train::Precision precision_of(const test::combinations::Precision& drawn) {
  const DType dtype = drawn.autocast.value_or(drawn.weights);
  if (dtype == DType::f64) return train::Precision::fp64;
  if (dtype == DType::f32) return train::Precision::fp32;
  return dtype == DType::bf16 ? train::Precision::bf16 : train::Precision::fp16;
}

void fit(Run& run, Mode mode, const test::combinations::Combination& drawn, const dist::ProcessGroup& group) {
  run.device = group.device();
  const auto model = make_model(drawn, group.device());
  for (const auto& [name, block] : model->get_submodule("blocks").named_children()) run.count_calls(*block);
  const dist::Mesh mesh(group, drawn.mesh);
  dist::Parallel parallel = dist::parallelize(*model, mesh, drawn.parallel);
  const auto optimizer = make_optimizer(drawn, *model);
  // The last batch has one sample, so some ranks get none.
  const Batch samples = global_batch(drawn, 10);
  const auto repeated = [](const Tensor& whole) { return cat({whole, whole.flip(0), whole.narrow(0, 0, 1)}); };
  data::DataLoader loader(data::TensorDataset({repeated(samples[0]), repeated(samples[1])}),
                          {.batch_size = drawn.batch_size, .shard = {mesh.data().rank(), mesh.data().size()}});
  // Each rank checks at another time, so some replay while others record.
  train::Trainer trainer(
      parallel, *optimizer, train::classification(),
      {.epochs = 3,
       .micro_batch_size = drawn.micro_batch_size,
       .precision = precision_of(drawn.precision),
       .half_weights = drawn.precision.weights == DType::f16 || drawn.precision.weights == DType::bf16,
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
    // Two calls for each shape, and for the first step or the first batch after training, which differ.
    RANK_REQUIRE(graphed.training_calls <= 6);
    RANK_REQUIRE(graphed.scoring_calls <= 6);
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
  // Both shapes run once in each epoch, and once each for the weights and the average. The start and the change
  // take a few calls more.
  CHECK(graphed.training_calls <= 2 * epochs + 4);
  CHECK(graphed.scoring_calls <= 2 * 2 * epochs + 4);
  CHECK(graphed.bytes.back() == graphed.bytes[settled_epoch]);
}

TEST_CASE("Trainer: in graph mode an evaluation that cannot be replayed runs eagerly", "[ranks]") {
  const int kind = GENERATE(0, 1, 2);
  test::on_ranks(2, [&](dist::ProcessGroup& group) {
    std::vector<Tensor> kept;
    train::Task task = train::classification();
    // Only on one rank, so the other replays beside it.
    task.metrics.emplace_back("own", [&](const Tensor& logits, const Batch& batch) {
      Tensor sum = logits.sum();
      if (group.rank() == 1) return sum;
      if (kind == 0) return full_like(sum, sum.item<double>() > 0 ? 1 : 2);
      if (kind == 1) return sum * batch.indices.front();
      return kept.emplace_back(sum);
    });
    Run eager;
    Run graphed;
    fit(eager, Mode::eager, task, group);
    fit(graphed, Mode::graph, task, group);
    expect_as_eager(graphed, eager);
    RANK_REQUIRE(group.rank() == 0 || graphed.scoring_calls <= eager.scoring_calls - 2 * epochs);
    RANK_REQUIRE(group.rank() == 1 || kind != 2 || std::ssize(kept) == 2 * eager.scoring_calls);
  });
}

TEST_CASE("Trainer: random combinations of distributed features train and score alike in both modes", "[ranks]") {
  check_combination(GENERATE(range(0, 8)));
}

TEST_CASE("Trainer: 100 more random combinations train and score alike in both modes", "[.slow]") {
  check_combination(GENERATE(range(1000, 1100)));
}
