#include "tools/trainer/run_directory.h"

#include <cmath>
#include <system_error>

#include "core/dispatch/fallbacks.h"
#include "core/errors/fail.h"
#include "core/io/atomic_file.h"
#include "core/io/temporary_files.h"
#include "distributed/launch/held_folders.h"
#include "distributed/launch/job_record.h"
#include "distributed/world.h"
#include "tools/trainer/json_object.h"
#include "tools/trainer/metrics_file.h"
#include "tools/trainer/standard_streams.h"

namespace tessera::train {
namespace {

namespace fs = std::filesystem;
using detail::fail;
using detail::JsonObject;

constexpr const char* metrics_file = "metrics.jsonl";
constexpr const char* model_file = "model.safetensors";
constexpr const char* summary_file = "summary.json";

void add_scores(JsonObject& object, const Evaluation& evaluation) {
  object.number("test_loss", evaluation.loss);
  for (const auto& [name, value] : evaluation.metrics) object.number(name, value);
}

}  // namespace

void RunDirectory::check_unused(const fs::path& path) {
  std::error_code ignored;
  if (fs::exists(path, ignored) && !fs::is_directory(path, ignored)) {
    fail<InputError>("train: {} is a file; a run needs a folder", path);
  }
  for (const char* name : {metrics_file, model_file, summary_file, "config.toml", "checkpoints",
                           "model.safetensors.index.json", "adapter_model.safetensors"}) {
    if (fs::exists(path / name, ignored)) {
      fail<InputError>(
          "train: {} already holds a run (it has {}); resume it, choose another folder, or remove this one", path,
          name);
    }
  }
}

RunDirectory::RunDirectory(fs::path path, const RunDirectoryOptions& options)
    : path_(std::move(path)), group_(options.group), tokens_per_sample_(options.tokens_per_sample) {
  detail::reserve_standard_streams();
  if (group_.rank() != 0) return;
  std::optional<int64_t> resume_from = options.resume_from;
  if (!resume_from && detail::inherits_folder(path_)) resume_from = 0;
  if (!resume_from) check_unused(path_);
  if (detail::is_held_by_another_job(path_)) {
    fail<InputError>("train: another process is writing {}; stop it, or choose another folder", path_ / metrics_file);
  }
  // A new folder is held before its first file exists, which a restart would otherwise take for another run's.
  if (!resume_from) detail::hold_folder(path_);
  std::error_code error;
  fs::create_directories(path_, error);
  if (error) fail<InputError>("train: cannot create the folder {}: {}", path_, error.message());
  metrics_ = std::make_unique<detail::MetricsFile>(path_ / metrics_file, resume_from);
  detail::hold_folder(path_);
  // A run that was killed while it wrote its weights has left a hidden file of their size.
  if (resume_from) detail::remove_abandoned_files(path_);
  throughput_ = std::make_unique<detail::MetricsFile>(path_ / "throughput.jsonl", resume_from.value_or(0));
  if (!resume_from) throughput_->cut();
}

RunDirectory::~RunDirectory() = default;

// This is not done in the constructor, so that a run that is refused before its first step leaves the earlier one as it
// was.
void RunDirectory::take_over() const {
  if (!metrics_->awaits_cut()) return;
  std::error_code ignored;
  fs::remove(path_ / summary_file, ignored);
  throughput_->cut();
  metrics_->cut();
}

void RunDirectory::save_model(const nn::ModuleBase& model, DType dtype, const Metadata& metadata) const {
  dist::save_model(model, path_ / model_file, group_, {.dtype = dtype, .metadata = metadata});
}

void RunDirectory::save_summary(const FitResult& result) const {
  if (!metrics_) return;
  take_over();
  JsonObject summary;
  summary.integer("resumed_from", result.first_step).integer("steps", result.steps);
  if (detail::own_job_record() != nullptr) summary.integer("restarts", dist::restart_count());
  // An attempt that only had the files left to write took no step.
  const bool only_finished = dist::restart_count() > 0 && result.first_step == result.steps;
  summary.integer("skipped_steps", result.skipped_steps);
  summary.number("loss", only_finished ? metrics_->last_kept_loss() : result.loss);
  if (result.evaluation) add_scores(summary, *result.evaluation);
  summary.number("train_seconds", result.seconds);
  summary.number("samples_per_second", static_cast<double>(result.samples) / result.seconds);
  if (tokens_per_sample_) {
    summary.number("tokens_per_second", static_cast<double>(result.samples * *tokens_per_sample_) / result.seconds);
  }
  std::vector<JsonObject> ranks;
  for (const RankUsage& usage : result.ranks) {
    JsonObject& rank = ranks.emplace_back();
    rank.integer("peak_bytes", usage.peak_bytes).integer("state_bytes", usage.state_bytes);
    rank.integer("sent_bytes", usage.sent_bytes);
  }
  std::vector<JsonObject> fallbacks;
  for (const detail::Fallback& fallback : detail::fallbacks()) {
    JsonObject& entry = fallbacks.emplace_back();
    entry.string("operation", fallback.operation).string("problem", fallback.problem).string("reason", fallback.reason);
  }
  summary.objects("ranks", ranks).objects("fallbacks", fallbacks);
  detail::write_file_atomically(path_ / summary_file, summary.line());
}

void RunDirectory::on_begin(const RunPlan& plan) {
  // In a restarted job, the step to resume from is known only now.
  if (!metrics_ || !metrics_->awaits_cut() || !detail::inherits_folder(path_)) return;
  metrics_->find_cut(plan.first_step);
  throughput_->find_cut(plan.first_step);
}

void RunDirectory::on_step(const StepReport& report) {
  if (!metrics_) return;
  take_over();
  JsonObject line;
  line.integer("step", report.step).number("loss", report.loss).number("lr", report.lr);
  if (report.grad_norm) line.number("grad_norm", *report.grad_norm);
  if (report.loss_scale) line.number("loss_scale", *report.loss_scale);
  if (report.grad_norm || report.skipped) line.boolean("skipped", report.skipped);
  metrics_->append(line.line());
  const auto rate = [&](int64_t count) { return std::round(10 * static_cast<double>(count) / report.seconds) / 10; };
  JsonObject rates;
  rates.integer("step", report.step).number("samples_per_second", rate(report.samples));
  if (tokens_per_sample_) rates.number("tokens_per_second", rate(report.samples * *tokens_per_sample_));
  throughput_->append(rates.line());
}

void RunDirectory::on_evaluation(const Evaluation& evaluation) {
  if (!metrics_) return;
  take_over();
  // A run that is resumed at its last step scores that step again.
  if (metrics_->last_kept_line().starts_with(detail::text(R"({{"step": {}, "test_loss")", evaluation.step))) return;
  JsonObject line;
  add_scores(line.integer("step", evaluation.step), evaluation);
  metrics_->append(line.line());
}

void RunDirectory::on_checkpoint(int64_t /*step*/) {
  if (metrics_) metrics_->sync();
}

}  // namespace tessera::train
