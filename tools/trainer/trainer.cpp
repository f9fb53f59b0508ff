// Every run ends in `fit`, in one of three ways:
//  - It finishes, or is stopped by a signal or a callback. `end` scores and saves it.
//  - Something fails on all ranks between two updates. That is a failure of a loader, a callback, a loss, a metric or
//    a checkpoint, which SharedFailure passes to the other ranks, and a failure that all ranks meet in a forward or
//    backward pass. The weights are then consistent, and `keep_progress` saves them before the failure is thrown.
//  - Some ranks fail inside the model, or an update or a collective fails. Only the earlier checkpoints remain.
// Weights that have diverged are never saved, since they would push out the good checkpoints.

#include "tools/trainer/trainer.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "autograd/ops/creation.h"
#include "autograd/ops/elementwise.h"
#include "core/errors/fail.h"
#include "core/memory.h"
#include "distributed/world.h"
#include "optim/optimizer_state.h"
#include "tools/trainer/divergence.h"
#include "tools/trainer/evaluator.h"
#include "tools/trainer/finite_weights.h"
#include "tools/trainer/forward.h"
#include "tools/trainer/report_queue.h"
#include "tools/trainer/run_checkpoints.h"
#include "tools/trainer/shared_failure.h"
#include "tools/trainer/standard_streams.h"
#include "tools/trainer/trainer_access.h"
#include "tools/trainer/usage.h"

namespace tessera::train {
namespace {

using detail::Ending;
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
        task_(std::move(task)),
        train_step_(parallel, optimizer, holding_loss(task_), options, [this] { check_loss(); }),
        evaluator_(
            parallel, holding_failures(task_),
            {.precision = options.precision, .half_weights = options.half_weights, .max_batches = options.eval_batches},
            detail::graph_options(options)),
        reports_(options.report_every.value_or(train_step_.device().is_cuda() ? gpu_report_every : 1),
                 train_step_.device()),
        divergence_(options.nan_patience) {
    if (options.schedule) scheduler_.emplace(optimizer, options.schedule);
    if (options.average_decay) average_.emplace(parallel.model(), optim::WeightAverageOptions{*options.average_decay});
    if (options.checkpoints.folder.empty()) return;

    detail::reserve_standard_streams();
    dist::Checkpointer& saved = checkpoints_.emplace(options, task_, ranks()).checkpointer();
    saved.add("model", parallel.model()).add("optimizer", optimizer);
    if (scheduler_) saved.add("scheduler", *scheduler_);
    if (train_step_.scaler() != nullptr) saved.add("scaler", *train_step_.scaler());
    if (average_) saved.add("average", *average_);
  }

  std::optional<dist::CheckpointInfo> resume() {
    if (!checkpoints_) fail("Trainer: there is nothing to resume from; set checkpoints.folder");
    has_chosen_start_ = true;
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
    resume_after_restart();
    std::optional<dist::InterruptGuard> interrupts;
    if (options_.stop_on_signal) interrupts.emplace();
    failure_.begin();
    ending_ = Ending::broken;

    try {
      begin({.first_step = step_, .steps = steps, .steps_per_epoch = train_loader.size()});
      take_steps(steps, train_loader, test_loader, interrupts);
      end(test_loader);
    } catch (const dist::CommunicationError&) {
      ending_ = Ending::broken;
      // A user's function that failed may have skipped a collective that the other ranks called.
      failure_.throw_if_held();
      throw;
    } catch (const std::exception& error) {
      keep_progress(error.what());
      throw;
    } catch (...) {
      keep_progress("the run failed");
      throw;
    }
    return result_;
  }

 private:
  friend class Trainer;
  friend struct detail::TrainerAccess;

  const dist::ProcessGroup& ranks() const { return parallel_.mesh().all(); }
  const std::vector<double>& initial_lrs() const { return detail::OptimizerAccess::state(optimizer_).initial_lrs; }

  /// Whether a rank whose training loss throws goes on to the update, where all stop. A replay cannot stop there, and a
  /// GPU would have to be waited for.
  bool holds_loss() const {
    return ranks().size() > 1 && ranks().device().is_cpu() && !detail::graph_options(options_);
  }

  Task holding_loss(Task task) {
    if (!task.loss || !holds_loss()) return task;
    task.loss = [this, inner = task.loss](const Tensor& output, const data::Batch& batch) {
      Tensor value;
      // The other ranks wait for this one's backward pass.
      return failure_.attempt([&] { value = inner(output, batch); }) ? value : output.sum() * 0;
    };
    return task;
  }

  void check_loss() {
    if (!holds_loss()) return;
    // Only the step's own traffic is reported.
    const int64_t sent_before = detail::sent_bytes(ranks());
    failure_.check();
    sent_bytes_ -= detail::sent_bytes(ranks()) - sent_before;
  }

  /// A function may fail on one rank's samples, or on the last pipeline stage, while the others go on scoring.
  Task holding_failures(Task task) {
    const auto hold = [this](BatchFunction& function) {
      const bool is_replayed = detail::graph_options(options_) && detail::has_only_library_functions({}, {function});
      if (!function || is_replayed) return;
      function = [this, inner = function](const Tensor& output, const data::Batch& batch) {
        Tensor value;
        return failure_.attempt([&] { value = inner(output, batch); }) ? value : zeros({});
      };
    };
    hold(task.loss);
    hold(task.test_loss);
    for (auto& [name, metric] : task.metrics) hold(metric);
    return task;
  }

  void resume_after_restart() {
    if (std::exchange(has_chosen_start_, true) || !checkpoints_) return;
    if (checkpoints_->is_left_by_earlier_attempt(ranks())) resume();
  }

  /// A run that cannot be scored should fail now, not when it has finished.
  void check_loaders(const data::DataLoader& train_loader, const data::DataLoader* test_loader) const {
    detail::check_shard(train_loader, parallel_.mesh());
    if (test_loader == nullptr) return;
    detail::check_shard(*test_loader, parallel_.mesh());
    detail::batches_to_score(*test_loader, options_.eval_batches);
    if (checkpoints_) checkpoints_->check_best_metric();
  }

  /// If one callback fails, the others still get the event.
  template <class Event, class... Args>
  void notify(Event event, const Args&... args) {
    for (Callback* callback : callbacks_) failure_.attempt([&] { (callback->*event)(args...); });
  }

  void begin(const RunPlan& plan) {
    if (!parallel_.model().is_training()) parallel_.model().train();
    result_ = {.first_step = step_, .loss = std::numeric_limits<double>::quiet_NaN()};
    sent_bytes_ = 0;
    stopping_ = false;
    dist::report_progress(step_);
    if (checkpoints_) checkpoints_->forget_failure();
    notify(&Callback::on_begin, plan);
    failure_.check();
    if (!masks_) masks_ = detail::non_finite_names(parallel_.model().named_parameters(), ranks());
    // Other Trainers may have used the optimizer since, and the user may have set a rate or loaded weights.
    if (scheduler_) {
      const int64_t scheduled_step = scheduler_->current_step();
      if (initial_lrs() != last_initial_lrs_) scheduler_.emplace(optimizer_, options_.schedule);
      scheduler_->set_step(scheduled_step);
    }
    if (average_) detail::follow_weights(*average_);
    reports_.restart_clock();
  }

  bool is_scoring_due(const data::DataLoader* test_loader) const {
    return test_loader != nullptr && options_.eval_every && step_ % *options_.eval_every == 0;
  }

  void take_steps(int64_t steps, data::DataLoader& train_loader, data::DataLoader* test_loader,
                  const std::optional<dist::InterruptGuard>& interrupts) {
    // The run that is being resumed failed in this evaluation.
    if (step_ < steps && is_scoring_due(test_loader) && checkpoints_ && checkpoints_->lacks_score(step_)) {
      score(*test_loader);
      save();
    }
    while (step_ < steps && !stopping_ && result_.signal == 0) {
      take_step(train_loader);
      if (step_ == steps) break;
      // With several ranks, agreeing on signals makes the host wait, as a report does anyway.
      const bool asks = reports_.is_full() || ranks().size() == 1;
      if (reports_.is_full()) report();
      const bool scores = is_scoring_due(test_loader);
      if (scores) score(*test_loader);
      const bool saves = checkpoints_ && checkpoints_->is_due(step_, false);
      if (saves) save();
      if (interrupts && (asks || scores || saves)) result_.signal = interrupts->received(ranks());
    }
  }

  void end(data::DataLoader* test_loader) {
    report();
    const std::optional<std::string> diverged = diverged_parameter();
    failure_.attempt([&] { divergence_.check_ending(diverged); });
    failure_.check();
    const int64_t state_bytes = train_step_.state_bytes();
    const bool is_scored = result_.evaluation && result_.evaluation->step == step_;
    if (test_loader != nullptr && !is_scored && result_.signal == 0) score(*test_loader);
    settle(result_.signal != 0 || (checkpoints_ && checkpoints_->is_due(step_, true)));
    failure_.check();
    result_.steps = step_;
    const int64_t peak_bytes = memory_stats(train_step_.device()).peak_allocated_bytes;
    result_.ranks = detail::gather_usage({peak_bytes, state_bytes, sent_bytes_}, ranks());
    last_initial_lrs_ = initial_lrs();
    notify(&Callback::on_end);
    failure_.check();
  }

  /// Runs while the exception whose message is `cause` is being handled.
  void keep_progress(const std::string& cause) {
    ending_ = Ending::broken;
    // The steps before a failure are logged in any case.
    deliver_reports();
    last_initial_lrs_ = initial_lrs();
    if (train_step_.is_updating() || !failure_.is_on_all_ranks()) return;
    if (std::exchange(is_average_swapped_, false) && average_) average_->swap();
    if (const std::optional<std::string> problem = settle(/*saves=*/true)) {
      fail("{}; the {} steps before that could not be saved: {}", cause, step_, *problem);
    }
  }

  void take_step(data::DataLoader& loader) {
    // It differs at the start, and if the same loader is also the one that is scored.
    if (loader.step() != step_) loader.seek(step_);
    const data::Batch batch = next_batch(loader);
    const int64_t sent_before = detail::sent_bytes(ranks());
    reports_.push({.step = step_ + 1, .samples = batch.global_size, .lr = optimizer_.lr()}, train_step_(batch));
    sent_bytes_ += detail::sent_bytes(ranks()) - sent_before;
    ++step_;
    dist::report_progress(step_);
    if (average_) average_->update();
    if (scheduler_) failure_.attempt([&] { scheduler_->step(); });
    notify(&Callback::on_update, step_);
  }

  /// No rank starts on a batch unless all have theirs.
  data::Batch next_batch(data::DataLoader& loader) {
    // Checking with other GPUs makes the host wait, which is not worth it for samples that are already in memory.
    if (ranks().size() > 1 && train_step_.device().is_cuda() && !loader.dataset().tensors().empty()) {
      return loader.next();
    }
    data::Batch batch;
    failure_.attempt([&] { batch = loader.next(); });
    failure_.check();
    return batch;
  }

  void deliver_reports() {
    failure_.attempt([&] {
      for (const StepReport& report : reports_.drain()) {
        result_.loss = report.loss;
        result_.samples += report.samples;
        result_.seconds += report.seconds;
        result_.skipped_steps += report.skipped ? 1 : 0;
        notify(&Callback::on_step, report);
        divergence_.observe(report);
      }
    });
  }

  void report() {
    deliver_reports();
    failure_.check();
  }

  Evaluation evaluate(data::DataLoader& loader) {
    Evaluation evaluation = evaluator_(loader, [&] { return next_batch(loader); });
    failure_.check();
    return evaluation;
  }

  void score(data::DataLoader& loader) {
    report();
    Evaluation evaluation = evaluate(loader);
    evaluation.step = step_;
    if (average_) {
      average_->swap();
      is_average_swapped_ = true;
      const Evaluation averaged = evaluate(loader);
      is_average_swapped_ = false;
      average_->swap();
      evaluation.metrics["average_loss"] = averaged.loss;
      for (const auto& [name, value] : averaged.metrics) evaluation.metrics["average_" + name] = value;
    }
    result_.evaluation = evaluation;
    if (checkpoints_) checkpoints_->observe(evaluation);
    notify(&Callback::on_evaluation, evaluation);
    failure_.check();
    reports_.restart_clock();
  }

  /// A parameter that training has made NaN or infinite. The last update can do that without any loss showing it.
  std::optional<std::string> diverged_parameter() const {
    if (!masks_) return {};
    for (const std::string& name : detail::non_finite_names(parallel_.model().named_parameters(), ranks())) {
      if (!masks_->contains(name)) return name;
    }
    return {};
  }

  bool has_diverged() const {
    // A rank whose reports could not be read has not seen the losses that the others have.
    const std::vector<std::string> verdicts = ranks().all_gather_bytes(divergence_.has_diverged() ? "diverged" : "");
    return std::find(verdicts.begin(), verdicts.end(), "diverged") != verdicts.end() || diverged_parameter();
  }

  void save() {
    report();
    if (!checkpoints_ || has_diverged()) return;
    notify(&Callback::on_checkpoint, step_);
    failure_.attempt([&] { checkpoints_->save(step_); });
    failure_.check();
    reports_.restart_clock();
  }

  /// Finishes the run's checkpoints, with one of this step if `saves`, and notes what became of the weights. Returns
  /// why that one could not be written. All failures are also held.
  std::optional<std::string> settle(bool saves) {
    const bool is_whole = !has_diverged();
    ending_ = is_whole ? Ending::whole : Ending::diverged;
    if (!checkpoints_) return {};
    // An earlier checkpoint's failure must not keep this one from being tried.
    failure_.attempt([&] { checkpoints_->wait(); });
    if (!is_whole) return {};
    std::optional<std::string> problem;
    if (saves && step_ > 0) {
      notify(&Callback::on_checkpoint, step_);
      failure_.attempt([&] {
        try {
          checkpoints_->save(step_);
          checkpoints_->wait();
        } catch (const Error& error) {
          problem = error.what();
          throw;
        }
      });
    }
    if (checkpoints_->has_failed(step_)) ending_ = Ending::unwritable;
    if (checkpoints_->is_saved(step_)) ending_ = Ending::saved;
    return problem;
  }

  dist::Parallel& parallel_;
  optim::Optimizer& optimizer_;
  TrainerOptions options_;
  Task task_;
  detail::TrainStep train_step_;
  detail::Evaluator evaluator_;
  detail::ReportQueue reports_;
  detail::DivergenceCheck divergence_;
  std::optional<optim::LRScheduler> scheduler_;
  /// The learning rates as the last `fit` left them. A rate that a callback set lasts for one step, whether or not the
  /// run then pauses.
  std::vector<double> last_initial_lrs_;
  std::optional<optim::WeightAverage> average_;
  std::optional<detail::RunCheckpoints> checkpoints_;
  std::vector<Callback*> callbacks_;
  detail::SharedFailure failure_{ranks()};
  /// The parameters that were not finite to begin with, such as attention masks.
  std::optional<std::set<std::string>> masks_;
  FitResult result_;
  Ending ending_ = Ending::broken;
  int64_t step_ = 0;
  int64_t sent_bytes_ = 0;
  bool has_chosen_start_ = false;  ///< By `resume`, or by the first `fit`.
  bool stopping_ = false;
  bool is_average_swapped_ = false;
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

namespace tessera::detail {

void TrainerAccess::survive_failed_checkpoints(train::Trainer& trainer, std::function<void(const Error&)> report) {
  std::optional<RunCheckpoints>& checkpoints = trainer.loop_->checkpoints_;
  if (checkpoints) checkpoints->survive_failures(std::move(report));
}

Ending TrainerAccess::ending(const train::Trainer& trainer) { return trainer.loop_->ending_; }

void TrainerAccess::save(train::Trainer& trainer) { trainer.loop_->settle(/*saves=*/true); }

}  // namespace tessera::detail
