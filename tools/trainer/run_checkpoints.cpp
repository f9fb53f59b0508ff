#include "tools/trainer/run_checkpoints.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/ranges.h>
#include "autograd/ops/creation.h"
#include "core/errors/fail.h"
#include "distributed/checkpoint/agreement.h"
#include "distributed/checkpoint/folder.h"
#include "distributed/launch/job_record.h"
#include "distributed/world.h"

namespace tessera::detail {
namespace {

bool higher_is_better(const train::CheckpointOptions& options) {
  return options.higher_is_better.value_or(!options.best_metric.ends_with("loss") &&
                                           !options.best_metric.ends_with("perplexity"));
}

std::string metric_key(const train::CheckpointOptions& options) {
  return std::string(best_metric_prefix) + options.best_metric;
}

std::vector<std::string> metric_names(const train::TrainerOptions& options, const train::Task& task) {
  std::vector<std::string> names = {"loss"};
  for (const auto& [name, metric] : task.metrics) names.push_back(name);
  for (const auto& [name, metric] : task.loss_metrics) names.push_back(name);
  if (!options.average_decay) return names;
  for (const std::string& name : std::vector(names)) names.push_back("average_" + name);
  return names;
}

}  // namespace

RunCheckpoints::RunCheckpoints(const train::TrainerOptions& options, const train::Task& task,
                               const dist::ProcessGroup& group)
    : options_(options.checkpoints),
      metric_names_(metric_names(options, task)),
      checkpointer_(options_.folder, group,
                    {.keep_last = options_.keep_last, .higher_is_better = higher_is_better(options_)}) {
  checkpointer_.add("best", best_);
}

std::optional<dist::CheckpointInfo> RunCheckpoints::load_latest() {
  wait();
  std::optional<dist::CheckpointInfo> loaded = checkpointer_.load_latest();
  if (loaded) saved_ = {.step = loaded->step, .has_score = loaded->score.has_value()};
  return loaded;
}

bool RunCheckpoints::is_left_by_earlier_attempt(const dist::ProcessGroup& group) const {
  if (own_job_record() == nullptr) return false;
  const auto compare = [&] {
    const std::vector<PublishedStep> steps = published_steps(options_.folder);
    const std::string newest = steps.empty() ? "" : text("{} {}", steps.back().step, steps.back().inode);
    // The note says what the job found there, which is another run's.
    const std::string key = text("newest checkpoint in {}", std::filesystem::absolute(options_.folder));
    const std::optional<std::string> found = job_note(key);
    if (!found) add_job_note(key, newest);
    return found && *found != newest && dist::restart_count() > 0 ? "own" : "";
  };
  return !from_first_rank(group, compare).empty();
}

bool RunCheckpoints::has_best_metric() const {
  return std::find(metric_names_.begin(), metric_names_.end(), options_.best_metric) != metric_names_.end();
}

void RunCheckpoints::check_best_metric() const {
  // A task need not have the default metric.
  const std::string& name = options_.best_metric;
  if (has_best_metric() || name.empty() || name == train::CheckpointOptions().best_metric) return;
  fail<InputError>("Trainer: checkpoints.best_metric is '{}', which evaluations do not have; use one of {}{}", name,
                   fmt::to_string(fmt::join(metric_names_, ", ")),
                   name.starts_with("average_") ? ", or set average_decay" : "");
}

void RunCheckpoints::observe(const train::Evaluation& evaluation) {
  scored_step_ = evaluation.step;
  score_.reset();
  if (options_.best_metric == "loss") score_ = evaluation.loss;
  if (const auto found = evaluation.metrics.find(options_.best_metric); found != evaluation.metrics.end()) {
    score_ = found->second;
  }
  if (!score_ || !is_better(*score_)) return;
  best_ = {{"score", full({}, *score_, {.dtype = DType::f64})}, {metric_key(options_), full({}, true)}};
  best_step_ = evaluation.step;
}

bool RunCheckpoints::is_better(double score) const {
  // The first release saved the score alone.
  const bool is_of_another_metric = best_.size() > 1 && !best_.contains(metric_key(options_));
  if (best_.empty() || is_of_another_metric) return !std::isnan(score);
  const auto best = best_.at("score").item<double>();
  return higher_is_better(options_) ? score > best : score < best;
}

bool RunCheckpoints::is_due(int64_t step, bool is_last) const {
  if (options_.every == 0) return false;
  return is_last || step == best_step_ || (options_.every && step % *options_.every == 0);
}

void RunCheckpoints::save(int64_t step) {
  wait();
  const std::optional<double> score = step == scored_step_ ? score_ : std::nullopt;
  if (has_failed(step) || (is_saved(step) && (saved_.has_score || !score))) return;
  write(step, [&] {
    checkpointer_.save(step, {.score = score, .metadata = options_.metadata});
    writing_ = {.step = step, .has_score = score.has_value()};
  });
}

void RunCheckpoints::wait() {
  const std::optional<Checkpoint> written = std::exchange(writing_, {});
  if (!written) return;
  write(written->step, [&] {
    checkpointer_.wait();
    saved_ = *written;
  });
}

void RunCheckpoints::write(int64_t step, const std::function<void()>& work) {
  try {
    work();
  } catch (const dist::CommunicationError&) {
    throw;
  } catch (const Error& error) {
    failed_step_ = step;
    if (!report_failure_) throw;
    report_failure_(error);
  }
}

}  // namespace tessera::detail
