#include "tools/trainer/trainer.h"

#include <limits>

#include "core/fail.h"
#include "core/memory.h"
#include "tools/trainer/forward.h"
#include "tools/trainer/nan_watch.h"
#include "tools/trainer/report_queue.h"
#include "tools/trainer/state_bytes.h"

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
  if (options.epochs && options.steps) {
    fail("Trainer: epochs is {} and steps is {}; set only one", *options.epochs, *options.steps);
  }
  return options;
}

int64_t total_steps(const TrainerOptions& options, const data::DataLoader& loader) {
  if (loader.size() == 0) {
    fail("Trainer: {} samples give no batch of {}", loader.dataset().size(), loader.options().batch_size);
  }
  if (const int world = loader.options().shard.world; world != 1) {
    fail("Trainer: the loader gives 1 of {} shards of each batch; it must give whole batches", world);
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
  Loop(nn::ModuleBase& model, optim::Optimizer& optimizer, Task task, const TrainerOptions& options)
      : model_(model),
        optimizer_(optimizer),
        task_(std::move(task)),
        options_(checked(options)),
        train_step_(model, optimizer, task_, options),
        reports_(options.report_every.value_or(train_step_.device().is_cuda() ? gpu_report_every : 1),
                 train_step_.device()),
        nan_watch_(options.nan_patience) {
    if (options.schedule) scheduler_.emplace(optimizer, options.schedule);
  }

  FitResult fit(data::DataLoader& train_loader, data::DataLoader* test_loader) {
    const int64_t steps = total_steps(options_, train_loader);
    if (options_.eval_batches == 0) test_loader = nullptr;
    // A run that cannot be scored should fail now, not when it has finished.
    if (test_loader != nullptr) detail::batches_to_score(*test_loader, options_.eval_batches);
    if (!model_.is_training()) model_.train();
    result_ = {.first_step = step_};
    stopping_ = false;
    const RunPlan plan{.first_step = step_, .steps = steps, .steps_per_epoch = train_loader.size()};
    for (Callback* callback : callbacks_) callback->on_begin(plan);

    reports_.restart_clock();
    while (step_ < steps && !stopping_) {
      take_step(train_loader);
      if (reports_.is_full()) report();
      const bool is_due = options_.eval_every && step_ % *options_.eval_every == 0;
      if (test_loader != nullptr && is_due && step_ < steps) score(*test_loader);
    }
    report();
    nan_watch_.check_ending();
    const bool is_scored = result_.evaluation && result_.evaluation->step == step_;
    if (test_loader != nullptr && !is_scored) score(*test_loader);

    result_.steps = step_;
    result_.peak_bytes = memory_stats(train_step_.device()).peak_allocated_bytes;
    result_.state_bytes = detail::state_bytes(model_, optimizer_);
    for (Callback* callback : callbacks_) callback->on_end();
    return result_;
  }

 private:
  friend class Trainer;

  void take_step(data::DataLoader& loader) {
    try {
      // It differs at the start, and if the same loader is also the one that is scored.
      if (loader.step() != step_) loader.seek(step_);
      const data::Batch batch = loader.next();
      reports_.push({.step = step_ + 1, .samples = batch.global_size, .lr = optimizer_.lr()}, train_step_(batch));
      ++step_;
      if (scheduler_) scheduler_->step();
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
    Evaluation evaluation = evaluate(
        model_, loader, task_,
        {.precision = options_.precision, .half_weights = options_.half_weights, .max_batches = options_.eval_batches});
    evaluation.step = step_;
    result_.evaluation = evaluation;
    for (Callback* callback : callbacks_) callback->on_evaluation(evaluation);
    reports_.restart_clock();
  }

  nn::ModuleBase& model_;
  optim::Optimizer& optimizer_;
  Task task_;
  TrainerOptions options_;
  detail::TrainStep train_step_;
  detail::ReportQueue reports_;
  detail::NanWatch nan_watch_;
  std::optional<optim::LRScheduler> scheduler_;
  std::vector<Callback*> callbacks_;
  FitResult result_;
  int64_t step_ = 0;
  bool stopping_ = false;
};

Trainer::Trainer(nn::ModuleBase& model, optim::Optimizer& optimizer, Task task, const TrainerOptions& options)
    : loop_(std::make_unique<Loop>(model, optimizer, std::move(task), options)) {}

Trainer::~Trainer() = default;

void Trainer::add_callback(Callback& callback) { loop_->callbacks_.push_back(&callback); }

FitResult Trainer::fit(data::DataLoader& train_loader) { return loop_->fit(train_loader, nullptr); }

FitResult Trainer::fit(data::DataLoader& train_loader, data::DataLoader& test_loader) {
  return loop_->fit(train_loader, &test_loader);
}

void Trainer::stop() { loop_->stopping_ = true; }

int64_t Trainer::step() const { return loop_->step_; }

optim::GradScaler* Trainer::scaler() const { return loop_->train_step_.scaler(); }

}  // namespace tessera::train
