// Random whole runs, each saved on one layout, resumed on another and exported, against one rank in plain eager code.

#include "tests/distributed/random_layouts_runs.h"

#include <set>

#include "autograd/modes.h"
#include "autograd/ops.h"
#include "distributed/adapter.h"
#include "tests/distributed/ranks.h"
#include "tools/trainer/trainer.h"

namespace random_layouts_runs_test {

using namespace tessera;
using namespace tessera::test::combinations;
namespace fs = std::filesystem;

namespace {

constexpr int64_t steps = 4;
constexpr double average_decay = 0.75;

double schedule(int64_t step) { return 1 - 0.125 * static_cast<double>(step); }

StateDict copy_of(const nn::ModuleBase& module) {
  StateDict copy;
  for (const auto& [name, value] : module.state_dict()) copy[name] = value.to(Device::cpu(), DType::f64).clone();
  return copy;
}

double labels_in(const Tensor& labels) { return (labels != ignored_label).sum().item<double>(); }

Tensor mean_loss(TokenModel& model, const Tensor& logits, const data::Batch& batch) {
  const Tensor penalties = model.take_penalties(logits);
  const Tensor loss = cross_entropy(logits, batch[1]);
  return penalties.defined() ? loss + penalties.mean() : loss;
}

/// The mean loss of an epoch's labels, on one rank.
double score_alone(const RandomRun& run, TokenModel& model, Device device) {
  const NoGradGuard no_grad;
  const AutocastGuard autocast(run.settings().precision.autocast);
  model.eval();
  double sum = 0;
  double labels = 0;
  for (const data::Batch& batch : make_loader(run, {}, device)) {
    sum += cross_entropy(model(batch[0]), batch[1], {.reduction = Reduction::sum}).item<double>();
    labels += labels_in(batch[1]);
  }
  return sum / labels;
}

struct Expected {
  StateDict initial;
  StateDict trained{};
  StateDict average{};
  std::set<std::string> buffers{};
  std::vector<double> losses{};
  std::vector<double> labels{};  ///< How many count in each step.
};

/// With no Parallel, scheduler, WeightAverage or checkpoint.
Expected train_alone(const RandomRun& run) {
  TokenModel model(run, run.seed, test::device());
  const auto optimizer = make_optimizer(run.settings(), model);
  const auto scaler = make_scaler(run.settings(), model);
  data::DataLoader loader = make_loader(run, {}, test::device());
  const double rate = optimizer->lr();
  Expected expected{.initial = copy_of(model), .average = copy_of(model)};
  for (const auto& [name, buffer] : model.named_buffers()) expected.buffers.insert(name);
  for (int64_t step = 0; step < steps; ++step) {
    const data::Batch batch = loader.next();
    optimizer->zero_grad();
    optimizer->set_lr(rate * schedule(step));
    Tensor loss;
    {
      std::optional<SamplePositionGuard> position;
      if (run.loop != Loop::plain_backward) position.emplace(batch.position());
      const AutocastGuard autocast(run.settings().precision.autocast);
      loss = mean_loss(model, model(batch[0]), batch);
    }
    scaler->backward(loss);
    REQUIRE_FALSE(scaler->step(*optimizer, run.settings().step).skipped.item<bool>());
    scaler->update();
    model.after_step();
    expected.losses.push_back(loss.item<double>());
    expected.labels.push_back(labels_in(batch[1]));
    expected.trained = copy_of(model);
    for (auto& [name, average] : expected.average) {
      const Tensor& now = expected.trained.at(name);
      average = expected.buffers.contains(name) ? now : average * average_decay + now * (1 - average_decay);
    }
  }
  return expected;
}

/// One rank's side of a run, up to the save or from it.
class Leg : train::Callback {
 public:
  /// The second leg starts from other weights and another seed, so it has only the checkpoint to go by.
  Leg(const RandomRun& run, size_t number, const dist::ProcessGroup& group, fs::path folder)
      : run_(run),
        layout_(run.layouts.at(number)),
        resumes_(number > 0),
        last_step_(resumes_ ? steps : run.saved_step),
        folder_(std::move(folder)),
        mesh_(group, layout_.mesh),
        model_(run, run.seed + number, group.device()),
        parallel_(dist::parallelize(model_, mesh_, parallel_options())),
        optimizer_(make_optimizer(run.settings(), model_)),
        loader_(make_loader(run, mesh_.data(), group.device())) {
    if (!run.penalizes_gradient) return;
    task_.loss = [this](const Tensor& logits, const data::Batch& batch) { return mean_loss(model_, logits, batch); };
  }

  void train(const Expected& expected) { run_.loop == Loop::trainer ? fit() : own_loop(expected); }

  StateDict state() const { return copy_of(model_); }

  std::vector<double> losses;
  /// Of an epoch after the last step, for the modules "model" and "average".
  std::map<std::string, double> scores;

 private:
  dist::ParallelOptions parallel_options() const {
    dist::ParallelOptions options = layout_.parallel;
    options.plan = plan_of(run_);
    return options;
  }

  void on_update(int64_t step) override {
    model_.after_step();
    if (step == last_step_) trainer_->stop();
  }
  void on_step(const train::StepReport& report) override { losses.push_back(report.loss); }

  train::TrainerOptions trainer_options() const {
    const Combination& settings = run_.settings();
    train::TrainerOptions options{.steps = steps,
                                  .schedule = schedule,
                                  .micro_batch_size = layout_.micro_batch_size,
                                  .clip_norm = settings.step.clip_norm,
                                  .clip_per_group = settings.step.clip_per_group,
                                  .precision = trainer_precision(settings.precision),
                                  .half_weights = has_half_weights(settings.precision),
                                  .loss_scaler = loss_scaler_options(settings),
                                  .recompute = layout_.recomputes,
                                  .average_decay = average_decay,
                                  .checkpoints = {.folder = folder_},
                                  .mode = run_.uses_graphs ? train::Mode::graph : train::Mode::eager};
    if (settings.precision.scaling == Scaling::layers) options.layer_scaler = layer_scaler_options(settings);
    return options;
  }

  void fit() {
    train::Trainer& trainer = trainer_.emplace(parallel_, *optimizer_, task_, trainer_options());
    trainer.add_callback(*this);
    RANK_REQUIRE(trainer.resume().has_value() == resumes_);
    if (!resumes_) {
      trainer.fit(loader_);
      return;
    }
    data::DataLoader test_loader = make_loader(run_, mesh_.data(), mesh_.all().device());
    const train::Evaluation evaluation = trainer.fit(loader_, test_loader).evaluation.value_or(train::Evaluation());
    scores = {{"model", evaluation.loss}, {"average", evaluation.metrics.at("average_loss")}};
  }

  /// The mean over the data ranks that backward takes is then the mean over the global batch's labels.
  Tensor plain_backward(const data::Batch& batch, optim::GradScaler& scaler, double labels) {
    Tensor loss;
    {
      const AutocastGuard autocast(run_.settings().precision.autocast);
      const Tensor logits = model_(batch[0]);
      loss = cross_entropy(logits, batch[1], {.reduction = Reduction::sum}) * (mesh_.data().size() / labels);
      if (const Tensor penalties = model_.take_penalties(logits); penalties.defined()) {
        loss = loss + penalties.sum() * mesh_.data().size() / batch.global_size;
      }
    }
    scaler.backward(loss);
    const Tensor mean = loss.detach().clone();
    mesh_.data().all_reduce(mean, dist::ReduceOp::avg);
    return mean;
  }

  void own_loop(const Expected& expected) {
    const Combination& settings = run_.settings();
    for (const auto& [name, block] : model_.get_submodule("blocks").named_children()) {
      block->set_recompute(layout_.recomputes);
    }
    const auto scaler = make_scaler(settings, model_);
    optim::LRScheduler scheduler(*optimizer_, schedule);
    optim::WeightAverage average(model_, {.decay = average_decay});
    dist::Checkpointer checkpoints(folder_, mesh_.all());
    checkpoints.add("model", model_).add("optimizer", *optimizer_).add("scheduler", scheduler);
    checkpoints.add("scaler", *scaler).add("average", average).add("loader", loader_);
    RANK_REQUIRE(checkpoints.load_latest().has_value() == resumes_);

    const dist::PassOptions pass{layout_.micro_batch_size, settings.precision.autocast, scaler.get()};
    while (loader_.step() < last_step_) {
      const data::Batch batch = loader_.next();
      optimizer_->zero_grad();
      const Tensor loss = run_.loop == Loop::forward_backward
                              ? parallel_.forward_backward(batch, task_.loss, pass)
                              : plain_backward(batch, *scaler, expected.labels.at(batch.step));
      scaler->step(*optimizer_, settings.step);
      scaler->update();
      scheduler.step();
      average.update();
      model_.after_step();
      losses.push_back(loss.item<double>());
    }
    checkpoints.save(last_step_);
    checkpoints.wait();
    if (!resumes_) return;
    for (const char* module : {"model", "average"}) {
      scores[module] = train::evaluate(parallel_, loader_, task_,
                                       {trainer_precision(settings.precision), has_half_weights(settings.precision)})
                           .loss;
      average.swap();
    }
  }

  const RandomRun& run_;
  const Combination& layout_;
  bool resumes_;
  int64_t last_step_;
  fs::path folder_;
  dist::Mesh mesh_;
  TokenModel model_;
  dist::Parallel parallel_;
  std::unique_ptr<optim::Optimizer> optimizer_;
  data::DataLoader loader_;
  train::Task task_ = train::classification();
  std::optional<train::Trainer> trainer_;
};

/// The parameters are compared by how far they have moved, which is a small part of their size.
void expect_state(const StateDict& actual, const StateDict& wanted, const Expected& expected, const Bounds& bounds,
                  const std::string& what) {
  RANK_REQUIRE(actual.size() == wanted.size());
  std::vector<Tensor> actual_moves;
  std::vector<Tensor> wanted_moves;
  for (const auto& [name, initial] : expected.initial) {
    if (expected.buffers.contains(name)) {
      test::expect_match(actual.at(name), wanted.at(name), bounds.update, (what + ": ").append(name));
      continue;
    }
    actual_moves.push_back((actual.at(name) - initial).flatten());
    wanted_moves.push_back((wanted.at(name) - initial).flatten());
  }
  RANK_REQUIRE(cat(wanted_moves).norm().item<double>() > 0);
  test::expect_match(cat(actual_moves), cat(wanted_moves), bounds.update, what);
}

/// An export loads strictly into a new model, which then has the one rank's weights and the spread run's score.
StateDict check_export(const RandomRun& run, const fs::path& folder, const std::string& module, double score,
                       const StateDict& buffers, Device device) {
  TokenModel model(run, run.seed + 2, device);
  if (run.model.lora) {
    RANK_REQUIRE(dist::export_adapter(folder, folder / module, {.module = module}).step == steps);
    dist::load_adapter(model, folder / module);
    model.load_state_dict(buffers, /*strict=*/false);  // PEFT's files have none.
  } else {
    const fs::path file = folder / (module + ".safetensors");
    RANK_REQUIRE(dist::export_checkpoint(folder, file, {.module = module}).step == steps);
    const StateDict exported = load_safetensors(file);
    model.load_state_dict(exported);
    RANK_REQUIRE(exported.size() == model.state_dict().size());
  }
  test::expect_match(tensor({score_alone(run, model, device)}, {.dtype = DType::f64}),
                     tensor({score}, {.dtype = DType::f64}), run.settings().precision.bounds.loss,
                     "the score of the exported " + module);
  return copy_of(model);
}

void check_run(uint64_t seed) {
  const RandomRun run = draw_run(seed);
  INFO(describe(run));
  const Expected expected = train_alone(run);
  const Bounds& bounds = run.settings().precision.bounds;
  const test::TempDir temp;
  for (const size_t number : {0, 1}) {
    INFO((number == 0 ? "before the save" : "after the resume"));
    test::on_ranks(run.layouts.at(number).ranks(), [&](dist::ProcessGroup& group) {
      const fs::path folder = test::shared_path(group, temp.path());
      Leg leg(run, number, group, folder);
      leg.train(expected);
      const auto saved = expected.losses.begin() + run.saved_step;
      const auto losses =
          number == 0 ? std::vector(expected.losses.begin(), saved) : std::vector(saved, expected.losses.end());
      test::expect_match(from_vector(leg.losses), from_vector(losses), bounds.loss, "the losses");
      if (number == 0) return;

      const StateDict state = leg.state();
      expect_state(state, expected.trained, expected, bounds, "the weights");
      if (group.rank() != 0) return;
      StateDict buffers = state;
      std::erase_if(buffers, [&](const auto& entry) { return !expected.buffers.contains(entry.first); });
      const auto exported = [&](const char* module) {
        return check_export(run, folder, module, leg.scores.at(module), buffers, group.device());
      };
      for (const auto& [name, value] : exported("model")) {
        test::expect(equal(value, state.at(name)), "the exported " + name);
      }
      expect_state(exported("average"), expected.average, expected, bounds, "the exported average");
    });
  }
}

}  // namespace

TEST_CASE("Random runs that resume on another layout match one rank", "[ranks][heavy]") {
  check_run(GENERATE(range(0, 36)));
}

TEST_CASE("2000 more random runs match one rank", "[.slow]") {
  const std::pair<int, int> seeds = slow_seeds("1000 3000");
  check_run(GENERATE_COPY(range(seeds.first, seeds.second)));
}

}  // namespace random_layouts_runs_test
