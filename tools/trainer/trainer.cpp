#include "tools/trainer/trainer.h"

#include <limits>

#include "core/fail.h"
#include "core/memory.h"
#include "tools/trainer/evaluator.h"
#include "tools/trainer/forward.h"
#include "tools/trainer/nan_watch.h"
#include "tools/trainer/report_queue.h"
#include "tools/trainer/run_checkpoints.h"
#include "tools/trainer/usage.h"

namespace tessera::train {
namespace {

using detail::fail;

constexpr int64_t gpu_report_every = 32;

TrainerOptions checked(const TrainerOptions& options) {
  const auto at_least = [](const char* name, std::optional<int64_t> value, int64_t least) {
    if (value && *value < least) fail("Trainer: {} is {}; it must be at least {}", name, *value, least);
  };
  at_least("epochs", options.epochs, 1);
  at_least("steps", options.steps, 1);
  at_least("micro_batch_size", options.micro_batch_size, 1);
  at_least("eval_every", options.eval_every, 1);
  at_least("eval_batches", options.eval_batches, 0);
  at_least("report_every", options.report_every, 1);
  at_least("nan_patience", options.nan_patience, 0);
  at_least("checkpoints.every", options.checkpoints.every, 0);
  if (options.epochs && options.steps) {
    fail("Trainer: epochs is {} and steps is {}; set only one", *options.epochs, *options.steps);
  }
  return options;
}

int64_t total_steps(const TrainerOptions& options, const data::DataLoader& loader) {
  if (loader.size() == 0) {
    fail("Trainer: {} samples give no batch of {}", loader.dataset().size(), loader.options().batch_size);
  }
  if (options.steps) return *options.steps;
  if (loader.dataset().size() == data::Dataset::endless) fail("Trainer: an endless dataset has no epochs; set steps");
  const int64_t epochs = options.epochs.value_or(1);
  if (epochs > std::numeric_limits<int64_t>::max() / loader.size()) {
    fail("Trainer: {} epochs of {} steps are too many to count", epochs, loader.size());
  }
  return epochs * loader.size();
}

}  // namespace

class Trainer::Loop {
 public:
  Loop(dist::Parallel& parallel, optim::Optimizer& optimizer, Task task, const TrainerOptions& options)
      : parallel_(parallel),
        optimizer_(optimizer),
        options_(checked(options)),
        train_step_(parallel, optimizer, task, options),
        evaluator_(
            parallel, std::move(task),
            {.precision = options.precision, .half_weights = options.half_weights, .max_batches = options.eval_batches},
            detail::graph_options(options)),
        reports_(options.report_every.value_or(train_step_.device().is_cuda() ? gpu_report_every : 1),
                 train_step_.device()),
        nan_watch_(options.nan_patience) {
    if (options.schedule) scheduler_.emplace(optimizer, options.schedule);
    if (options.average_decay) average_.emplace(parallel.model(), optim::WeightAverageOptions{*options.average_decay});
    if (options.checkpoints.folder.empty()) return;

    dist::Checkpointer& saved = checkpoints_.emplace(options.checkpoints, ranks()).checkpointer();
    saved.add("model", parallel.model()).add("optimizer", optimizer);
    if (scheduler_) saved.add("scheduler", *scheduler_);
    if (train_step_.scaler() != nullptr) saved.add("scaler", *train_step_.scaler());
    if (average_) saved.add("average", *average_);
  }

  std::optional<dist::CheckpointInfo> resume() {
    if (!checkpoints_) fail("Trainer: there is nothing to resume from; set checkpoints.folder");
    std::optional<dist::CheckpointInfo> loaded = checkpoints_->load_latest();
    if (!loaded) return loaded;
    step_ = loaded->step;
    // The saved rates are those of the old schedule, which differs if the run has been made longer.
    if (scheduler_) scheduler_->set_step(step_);
    return loaded;
  }

  FitResult fit(data::DataLoader& train_loader, data::DataLoader* test_loader) {
    const int64_t steps = total_steps(options_, train_loader);
    if (options_.eval_batches == 0) test_loader = nullptr;
    check_loaders(train_loader, test_loader);
    std::optional<dist::InterruptGuard> interrupts;
    if (options_.stop_on_signal) interrupts.emplace();
    begin({.first_step = step_, .steps = steps, .steps_per_epoch = train_loader.size()});

    try {
      take_steps(steps, train_loader, test_loader, interrupts);
      end(test_loader);
    } catch (const InputError&) {
      keep_progress();
      throw;
    }
    return result_;
  }

 private:
  friend class Trainer;

  const dist::ProcessGroup& ranks() const { return parallel_.mesh().all(); }

  /// A run that cannot be scored should fail now, not when it has finished.
  void check_loaders(const data::DataLoader& train_loader, const data::DataLoader* test_loader) const {
    detail::check_shard(train_loader, parallel_.mesh());
    if (test_loader == nullptr) return;
    detail::check_shard(*test_loader, parallel_.mesh());
    detail::batches_to_score(*test_loader, options_.eval_batches);
  }

  void begin(const RunPlan& plan) {
    if (!parallel_.model().is_training()) parallel_.model().train();
    result_ = {.first_step = step_, .loss = std::numeric_limits<double>::quiet_NaN()};
    sent_bytes_ = 0;
    stopping_ = false;
    for (Callback* callback : callbacks_) callback->on_begin(plan);
    // Other Trainers may have used the optimizer since, and the user may have set a rate or loaded weights.
    if (scheduler_) scheduler_.emplace(optimizer_, options_.schedule).set_step(step_);
    if (average_) detail::follow_weights(*average_);
    reports_.restart_clock();
  }

  void take_steps(int64_t steps, data::DataLoader& train_loader, data::DataLoader* test_loader,
                  const std::optional<dist::InterruptGuard>& interrupts) {
    while (step_ < steps && !stopping_ && result_.signal == 0) {
      take_step(train_loader);
      if (step_ == steps) break;
      // With several ranks, asking about signals makes the host wait, as a report does anyway.
      const bool asks = reports_.is_full() || ranks().size() == 1;
      if (reports_.is_full()) report();
      const bool scores = test_loader != nullptr && options_.eval_every && step_ % *options_.eval_every == 0;
      if (scores) score(*test_loader);
      const bool saves = checkpoints_ && checkpoints_->is_due(step_, false);
      if (saves) save();
      if (interrupts && (asks || scores || saves)) result_.signal = interrupts->received(ranks());
    }
  }

  /// A file that cannot be read leaves the weights whole. Several ranks cannot save, as only one of them met it.
  void keep_progress() {
    if (!checkpoints_ || ranks().size() > 1 || step_ == result_.first_step) return;
    save();
    checkpoints_->checkpointer().wait();
  }

  void end(data::DataLoader* test_loader) {
    report();
    nan_watch_.check_ending();
    const int64_t state_bytes = detail::state_bytes(parallel_.model(), optimizer_);
    const bool is_scored = result_.evaluation && result_.evaluation->step == step_;
    if (test_loader != nullptr && !is_scored && result_.signal == 0) score(*test_loader);
    if (checkpoints_ && (result_.signal != 0 || checkpoints_->is_due(step_, true))) {
      save();
      checkpoints_->checkpointer().wait();
    }
    result_.steps = step_;
    const int64_t peak_bytes = memory_stats(train_step_.device()).peak_allocated_bytes;
    result_.ranks = detail::gather_usage({peak_bytes, state_bytes, sent_bytes_}, ranks());
    for (Callback* callback : callbacks_) callback->on_end();
  }

  void take_step(data::DataLoader& loader) {
    try {
      // It differs at the start, and if the same loader is also the one that is scored.
      if (loader.step() != step_) loader.seek(step_);
      const data::Batch batch = loader.next();
      const int64_t sent_before = detail::sent_bytes(ranks());
      reports_.push({.step = step_ + 1, .samples = batch.global_size, .lr = optimizer_.lr()}, train_step_(batch));
      sent_bytes_ += detail::sent_bytes(ranks()) - sent_before;
      ++step_;
      if (scheduler_) scheduler_->step();
      if (average_) average_->update();
      for (Callback* callback : callbacks_) callback->on_update(step_);
    } catch (...) {
      // The steps before a failure are still logged.
      report();
      throw;
    }
  }

  void report() {
    for (const StepReport& report : reports_.drain()) {
      result_.loss = report.loss;
      result_.samples += report.samples;
      result_.seconds += report.seconds;
      result_.skipped_steps += report.skipped ? 1 : 0;
      for (Callback* callback : callbacks_) callback->on_step(report);
      nan_watch_.observe(report);
    }
  }

  void score(data::DataLoader& loader) {
    report();
    Evaluation evaluation = evaluator_(loader);
    evaluation.step = step_;
    if (average_) {
      average_->swap();
      const Evaluation averaged = evaluator_(loader);
      average_->swap();
      evaluation.metrics["average_loss"] = averaged.loss;
      for (const auto& [name, value] : averaged.metrics) evaluation.metrics["average_" + name] = value;
    }
    result_.evaluation = evaluation;
    if (checkpoints_) checkpoints_->observe(evaluation);
    for (Callback* callback : callbacks_) callback->on_evaluation(evaluation);
    reports_.restart_clock();
  }

  void save() {
    report();
    // Checkpoints of ruined weights would push out the good ones.
    if (!checkpoints_ || nan_watch_.has_diverged()) return;
    for (Callback* callback : callbacks_) callback->on_checkpoint(step_);
    checkpoints_->save(step_);
    reports_.restart_clock();
  }

  dist::Parallel& parallel_;
  optim::Optimizer& optimizer_;
  TrainerOptions options_;
  detail::TrainStep train_step_;
  detail::Evaluator evaluator_;
  detail::ReportQueue reports_;
  detail::NanWatch nan_watch_;
  std::optional<optim::LRScheduler> scheduler_;
  std::optional<optim::WeightAverage> average_;
  std::optional<detail::RunCheckpoints> checkpoints_;
  std::vector<Callback*> callbacks_;
  FitResult result_;
  int64_t step_ = 0;
  int64_t sent_bytes_ = 0;
  bool stopping_ = false;
};

Trainer::Trainer(nn::ModuleBase& model, optim::Optimizer& optimizer, Task task, const TrainerOptions& options)
    : alone_(detail::on_one_rank(model)), loop_(std::make_unique<Loop>(*alone_, optimizer, std::move(task), options)) {}

Trainer::Trainer(dist::Parallel& parallel, optim::Optimizer& optimizer, Task task, const TrainerOptions& options)
    : loop_(std::make_unique<Loop>(parallel, optimizer, std::move(task), options)) {}

Trainer::~Trainer() = default;

void Trainer::add_callback(Callback& callback) { loop_->callbacks_.push_back(&callback); }

std::optional<dist::CheckpointInfo> Trainer::resume() { return loop_->resume(); }

FitResult Trainer::fit(data::DataLoader& train_loader) { return loop_->fit(train_loader, nullptr); }

FitResult Trainer::fit(data::DataLoader& train_loader, data::DataLoader& test_loader) {
  return loop_->fit(train_loader, &test_loader);
}

void Trainer::stop() { loop_->stopping_ = true; }

int64_t Trainer::step() const { return loop_->step_; }

optim::GradScaler* Trainer::scaler() const { return loop_->train_step_.scaler(); }

optim::WeightAverage* Trainer::average() const {
  if (!loop_->average_) return nullptr;
  detail::follow_weights(*loop_->average_);
  return &*loop_->average_;
}

dist::Checkpointer* Trainer::checkpointer() const {
  return loop_->checkpoints_ ? &loop_->checkpoints_->checkpointer() : nullptr;
}

}  // namespace tessera::train
