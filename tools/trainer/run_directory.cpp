#include "tools/trainer/run_directory.h"

#include <cerrno>
#include <system_error>

#include "core/atomic_file.h"
#include "core/fail.h"
#include "tools/trainer/json_object.h"

namespace tessera::train {
namespace {

namespace fs = std::filesystem;
using detail::fail;
using detail::JsonObject;

constexpr const char* metrics_file = "metrics.jsonl";
constexpr const char* model_file = "model.safetensors";
constexpr const char* summary_file = "summary.json";

std::string last_error() { return std::generic_category().message(errno); }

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
  for (const char* name : {metrics_file, model_file, summary_file, "config.toml", "checkpoints"}) {
    if (fs::exists(path / name, ignored)) {
      fail<InputError>("train: {} already holds a run (it has {}); choose another folder, or remove this one", path,
                       name);
    }
  }
}

RunDirectory::RunDirectory(fs::path path) : path_(std::move(path)) {
  check_unused(path_);
  std::error_code error;
  fs::create_directories(path_, error);
  if (error) fail<InputError>("train: cannot create the folder {}: {}", path_, error.message());
  // Exclusive, so that of two runs started at once only one gets the folder.
  metrics_.reset(std::fopen((path_ / metrics_file).c_str(), "wxe"));
  if (!metrics_) fail<InputError>("train: cannot create {}: {}", path_ / metrics_file, last_error());
}

void RunDirectory::save_model(const nn::ModuleBase& model, DType dtype, const Metadata& metadata) const {
  save_safetensors(model.state_dict({.dtype = dtype}), path_ / model_file, metadata);
}

void RunDirectory::save_summary(const FitResult& result) const {
  JsonObject summary;
  summary.integer("resumed_from", result.first_step).integer("steps", result.steps);
  summary.integer("skipped_steps", result.skipped_steps).number("loss", result.loss);
  if (result.evaluation) add_scores(summary, *result.evaluation);
  summary.number("train_seconds", result.seconds);
  summary.number("samples_per_second", static_cast<double>(result.samples) / result.seconds);
  JsonObject rank;
  rank.integer("peak_bytes", result.peak_bytes).integer("state_bytes", result.state_bytes).integer("sent_bytes", 0);
  detail::write_file_atomically(path_ / summary_file, summary.objects("ranks", {rank}).line());
}

void RunDirectory::on_step(const StepReport& report) {
  JsonObject line;
  line.integer("step", report.step).number("loss", report.loss).number("lr", report.lr);
  if (report.grad_norm) line.number("grad_norm", *report.grad_norm);
  if (report.loss_scale) line.number("loss_scale", *report.loss_scale);
  if (report.grad_norm || report.skipped) line.boolean("skipped", report.skipped);
  append(line.line());
}

void RunDirectory::on_evaluation(const Evaluation& evaluation) {
  JsonObject line;
  add_scores(line.integer("step", evaluation.step), evaluation);
  append(line.line());
}

void RunDirectory::append(const std::string& line) {
  if (std::fputs(line.c_str(), metrics_.get()) < 0 || std::fflush(metrics_.get()) != 0) {
    fail("train: cannot write to {}: {}", path_ / metrics_file, last_error());
  }
}

}  // namespace tessera::train
