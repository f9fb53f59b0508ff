#include <algorithm>
#include <chrono>
#include <cmath>
#include <csignal>
#include <filesystem>
#include <future>
#include <iostream>
#include <mutex>
#include <utility>

#include "core/errors/fail.h"
#include "distributed/health/failure.h"
#include "distributed/launch/supervisor.h"
#include "nn/experts/routing.h"
#include "tools/cli/commands/commands.h"
#include "tools/cli/commands/layout.h"
#include "tools/cli/commands/memory_check.h"
#include "tools/cli/commands/optimization.h"
#include "tools/cli/commands/profile.h"
#include "tools/cli/commands/setup.h"
#include "tools/cli/options/words.h"
#include "tools/cli/run/earlier_run.h"
#include "tools/cli/run/recorded_settings.h"
#include "tools/cli/run/restarts.h"
#include "tools/cli/run/run_ending.h"
#include "tools/cli/run/train_settings.h"
#include "tools/cli/workload.h"
#include "tools/trainer/progress.h"
#include "tools/trainer/status_line.h"

namespace tessera::cli {
namespace {

namespace fs = std::filesystem;
using detail::text;

/// Attributes the time since its construction to named phases.
class WallClock {
 public:
  /// Records a phase that was timed elsewhere, as part of the current lap.
  void take(const std::string& phase, double seconds) {
    phases_.push_back(text("{} {:.2f}", phase, seconds));
    total_ += seconds;
  }
  /// Records a phase that took all the time not yet attributed.
  void lap(const std::string& phase) {
    take(phase, std::chrono::duration<double>(Clock::now() - start_).count() - total_);
  }

  std::string line() const { return text("wall time {:.2f} s: {}\n", total_, join(phases_, ", ")); }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point start_ = Clock::now();
  std::vector<std::string> phases_;
  double total_ = 0;
};

/// The scaler would refuse an unknown name too, but only after the data has been fetched.
void check_layer_names(const nn::Module& model, const optim::LayerScalerOptions& layers) {
  std::vector<std::string> names;
  for (const auto& [path, module] : model.named_modules()) {
    if (!path.empty()) names.push_back(path);
  }
  for (const auto& [name, scale] : layers.scales) {
    if (std::find(names.begin(), names.end(), name) != names.end()) continue;
    detail::fail<InputError>("--layer-scale: the model has no module '{}'; it has {}", name, join(names, ", "));
  }
}

/// What all ranks start from. Making it writes nothing, so a refused run leaves no folder behind.
struct Job {
  Settings settings;
  Options options;
  Values given;
  EarlierRun earlier;
  std::vector<std::string> kept;     ///< The resumed run's settings that stand in for defaults.
  std::vector<std::string> changes;  ///< The permitted changes to its settings.
  bool chooses_micro_batch = false;
  std::unique_ptr<const Data> data;
  WallClock clock;
  int64_t parameters = 0;
  int64_t steps = 0;
};

/// Refuses a model that cannot run, without allocating it.
void check_model(Job& job) {
  const std::unique_ptr<nn::Module> model = build_model(job.settings, Device::meta());
  check_layer_names(*model, trainer_options(job.settings).layer_scaler);
  job.parameters = 0;
  for (const Tensor& parameter : model->parameters()) job.parameters += parameter.numel();
  if (job.chooses_micro_batch) job.settings.trainer.micro_batch_size = fitting_micro_batch_size(*model, job.settings);
  // Memory is measured before the rehearsal shards the model, but an impossible layout is the error to report first.
  const std::optional<std::string> too_large = memory_problem(*model, job.settings);
  rehearse_layout(*model, job.settings);
  if (too_large) throw InputError(*too_large);
}

/// Lowers a default batch size to what the data holds, if the ranks can still divide it. Returns whether it did.
bool fit_batch_to_data(Job& job) {
  Settings& settings = job.settings;
  const int64_t micro = job.chooses_micro_batch ? 1 : settings.trainer.micro_batch_size.value_or(1);
  const int64_t unit = detail::sample_rank_count(mesh_shape(settings)) * micro;
  const int64_t largest = std::max(unit, job.data->train_size() / unit * unit);
  return std::exchange(settings.batch_size, std::min(settings.batch_size, largest)) > largest;
}

/// Whether data that fills no batch is trained on as one short batch, because the batch cannot be made smaller: it has
/// one sample for each rank, or it is a resumed run's.
bool takes_short_batch(const Job& job) {
  const Settings& settings = job.settings;
  if (!workload_of(settings).adapts_batch || job.data->train_size() >= settings.batch_size) return false;
  return job.earlier.settings || settings.batch_size == detail::sample_rank_count(mesh_shape(settings));
}

train::TrainerOptions options_for(const Job& job, const std::string& folder) {
  train::TrainerOptions options = trainer_options(job.settings);
  options.epochs.reset();
  options.steps = job.steps;
  options.schedule = make_schedule(job.settings, job.steps);
  options.checkpoints.folder = checkpoints_path(folder);
  options.checkpoints.metadata = weights_metadata(job.settings);
  options.checkpoints.best_metric = workload_of(job.settings).best_metric;
  options.stop_on_signal = true;
  return options;
}

std::string layout_text(const dist::Mesh& mesh, const LayoutSettings& layout) {
  if (mesh.all().size() == 1) return "";
  return text(", {} ranks ({}, ZeRO {})", mesh.all().size(), detail::describe_sizes(detail::groups_of(mesh).sizes),
              layout.zero);
}

void announce(const Job& job, const dist::Mesh& mesh, int workers, const std::string& init_notice,
              const std::optional<dist::CheckpointInfo>& resumed) {
  const Settings& settings = job.settings;
  warn_about_unused(job.options, job.given, settings);
  warn_about_schedule(settings);
  std::cout << text("{} ({} parameters) on {}: {} steps of {} {}, {} on {}{}\n", settings.model, job.parameters,
                    join(settings.data, ", "), job.steps, settings.batch_size, workload_of(settings).unit,
                    settings.precision, settings.device, layout_text(mesh, settings.layout));
  std::cout << job.data->summary(mesh, workers);
  for (const std::string& warning : job.data->warnings()) warn(warning);
  if (takes_short_batch(job)) {
    warn(text("the data fills only {} of a batch's {} {}, so every step takes all of it", job.data->train_size(),
              settings.batch_size, workload_of(settings).unit));
  }
  std::cout << init_notice;
  if (resumed) {
    for (const std::string& reason : resumed->skipped) warn(reason);
    const std::vector<std::string>& changes = job.changes;
    std::cout << text("resuming from step {}{}\n", resumed->step,
                      changes.empty() ? "" : " with " + join(changes, ", "));
    if (!job.kept.empty()) std::cout << text("keeping the run's {}\n", join(job.kept, ", "));
  } else if (settings.resume) {
    std::cout << text("{} has no checkpoint yet; starting afresh\n", settings.out);
  }
  std::cout << std::flush;
}

std::string closing_line(const train::FitResult& result, const std::string& folder) {
  const std::string skipped =
      result.skipped_steps == 0 ? "" : text(" ({} skipped: gradients not finite)", result.skipped_steps);
  return text("{} steps{} in {}; the weights and metrics are in {}\n", result.steps, skipped,
              detail::clock_time(result.seconds), folder);
}

/// A checkpoint of the first release has no settings. Loading it replaces the optimizer's rate and decay, so an edit of
/// those in config.toml shows as a difference from `asked`.
void check_loaded_optimizer(const Settings& settings, const optim::ParamGroup& asked, double factor,
                            const optim::Optimizer& loaded) {
  if (uses_custom_muon(settings)) return;
  std::vector<std::string> changes;
  const auto compare = [&](const char* name, double now, double before) {
    if (std::abs(now - before) > 1e-6 * now) changes.push_back(text("--{} {} (was {:.6g})", name, now, before));
  };
  if (factor > 0) compare("lr", asked.lr.value_or(0), loaded.lr() / factor);
  compare("weight-decay", asked.weight_decay.value_or(0), loaded.param_groups().front().weight_decay.value_or(0));
  if (!changes.empty()) refuse_changes(settings, changes);
}

std::optional<RunProblem> train_rank(const Job& job, const dist::Mesh& mesh, Device device) {
  Settings settings = job.settings;
  const Workload& workload = workload_of(settings);
  const std::unique_ptr<nn::Module> model = build_model(settings, device);
  job.data->initialize(*model, settings, device);
  dist::Parallel parallel = dist::parallelize(*model, mesh, parallel_options(settings));
  const std::string init_notice =
      workload.load_initial_weights(parallel, settings, job.earlier.checkpoint_step.has_value());
  const std::unique_ptr<optim::Optimizer> optimizer = make_optimizer(*model, settings, job.steps);
  data::DataLoader train_batches = job.data->train_loader(settings, mesh, device);
  data::DataLoader test_batches = job.data->test_loader(settings, mesh, device);
  if (settings.out.empty()) settings.out = claim_new_folder(short_name(settings.model), mesh.all());
  const train::TrainerOptions options = options_for(job, settings.out);
  const optim::ParamGroup first_group = optimizer->param_groups().front();
  train::Trainer trainer(parallel, *optimizer, workload.make_task(*model, settings), options);
  // A loader's checkpoint entry refuses a dataset of another size.
  if (!job.data->may_change_size()) trainer.checkpointer()->add("loader", train_batches);
  const std::optional<dist::CheckpointInfo> resumed = settings.resume ? trainer.resume() : std::nullopt;
  if (resumed && !job.earlier.has_checkpointed_settings) {
    check_loaded_optimizer(settings, first_group, options.schedule(resumed->step), *optimizer);
  }
  const SettingsEntry settings_entry(*trainer.checkpointer(), settings);

  // From the moment that there is a folder until its files are complete, a signal does not cut the run short.
  const dist::InterruptGuard interrupts;
  RunFolder folder(settings, job.earlier, mesh.all(), trainer.step(), /*is_claimed=*/job.settings.out.empty());
  trainer.add_callback(folder);
  RunEnding ending(settings, trainer, parallel, folder);
  const std::optional<int64_t> tokens = workload.tokens_per_sample(settings);
  train::ProgressBar progress({.unit = tokens ? "tokens" : workload.unit, .units_per_sample = tokens.value_or(1)});
  StepProfile profile;
  const bool is_first = mesh.all().rank() == 0;
  if (is_first) {
    announce(job, mesh, train_batches.options().num_workers, init_notice, resumed);
    if (settings.mode == "graph" && !detail::mixtures_in(*model).empty()) {
      warn("--mode graph: the shapes in a mixture of experts change from step to step, so the steps run eagerly");
    }
    trainer.add_callback(progress);
    if (settings.profile) trainer.add_callback(profile);
  }

  WallClock clock = job.clock;
  clock.lap("model");
  ending.fit(train_batches, test_batches);
  clock.take("steps", ending.result().seconds);
  clock.lap("evaluation and checkpoints");
  std::optional<RunProblem> problem = ending.save();
  clock.lap("saving");
  if (is_first && !problem) {
    std::cout << profile.report(fs::path(settings.out) / "profile.json") << clock.line()
              << closing_line(ending.result(), settings.out) << std::flush;
  }
  return problem;
}

void run_job(Job& job, bool may_change_batch) {
  Settings& settings = job.settings;
  const Workload& workload = workload_of(settings);
  job.chooses_micro_batch = workload.adapts_batch && !settings.trainer.micro_batch_size;
  std::future<std::unique_ptr<Data>> local_data =
      std::async(std::launch::async, workload.open_data, settings, /*may_download=*/false);
  const Device device = start_device(settings);
  // A GPU's first call is slow, so it overlaps with reading the data. Several ranks have their own processes and GPUs.
  if (detail::rank_count(mesh_shape(settings)) == 1) synchronize(device);
  if (job.earlier.settings) job.changes = changed_settings(settings, *job.earlier.settings);
  // The model is checked before the data is there, so that a refusal does not wait for a download.
  check_model(job);
  job.data = local_data.get();
  if (job.data == nullptr) job.data = workload.open_data(settings, /*may_download=*/true);
  const bool has_new_shapes = job.data->update_settings(settings);
  const bool has_new_batch = may_change_batch && fit_batch_to_data(job);
  if (has_new_shapes || has_new_batch) check_model(job);
  if (job.earlier.checkpoint_step) job.data->check_resume(job.earlier.metadata, settings);
  job.steps = total_steps(settings, takes_short_batch(job) ? settings.batch_size : job.data->train_size());
  job.clock.lap("device and data");

  if (job.earlier.finished_steps >= job.steps) {
    if (is_first_process())
      std::cout << text("{} has already finished, at step {}\n", settings.out, job.earlier.finished_steps.value_or(0));
    return;
  }
  if (job.earlier.checkpoint_step > job.steps) {
    detail::fail<InputError>(
        "--resume: the run in {} is at step {}, past its total of {}; --steps counts from the start", settings.out,
        job.earlier.checkpoint_step.value_or(0), job.steps);
  }
  check_weights_are_safe(settings, job.earlier);

  // Thrown only once every rank has returned, because an exception in one rank stops the others wherever they are.
  std::optional<RunProblem> problem;
  std::mutex mutex;
  detail::note_ranks_begin();
  on_each_rank(settings, device, [&](const dist::Mesh& mesh, Device own_device) {
    const std::optional<RunProblem> own = train_rank(job, mesh, own_device);
    const std::lock_guard lock(mutex);
    if (!problem || mesh.all().rank() == 0) problem = own;
  });
  if (problem && problem->is_bad_input && !is_first_process()) throw detail::EchoedInputError(problem->message);
  if (!problem || !is_first_process()) return;
  if (problem->is_bad_input) throw InputError(problem->message);
  if (problem->may_pass) throw Error(problem->message);
  throw detail::FinalError(problem->message);
}

}  // namespace

void run_train(const Arguments& arguments) {
  // A closed pipe loses the progress lines, not the run.
  std::signal(SIGPIPE, SIG_IGN);
  Job job;
  job.options = options_of(in_train, job.settings);
  TrainSources sources = resolve_train_settings(job.options, arguments.flags, job.settings);
  job.given = std::move(sources.given);
  job.earlier = std::move(sources.earlier);
  job.kept = std::move(sources.kept);
  if (!job.earlier.finished_steps) check_weights_are_safe(job.settings, job.earlier);
  train_with_restarts(job.settings, sources.config_text, [&] { run_job(job, sources.may_change_batch); });
}

}  // namespace tessera::cli
