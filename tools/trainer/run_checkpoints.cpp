#include "tools/trainer/run_checkpoints.h"

#include <cmath>

#include "autograd/ops/creation.h"

namespace tessera::detail {
namespace {

bool higher_is_better(const train::CheckpointOptions& options) { return options.best_metric != "loss"; }

}  // namespace

RunCheckpoints::RunCheckpoints(const train::CheckpointOptions& options, const dist::ProcessGroup& group)
    : options_(options),
      checkpointer_(options.folder, group,
                    {.keep_last = options.keep_last, .higher_is_better = higher_is_better(options)}) {
  checkpointer_.add("best", best_);
}

std::optional<dist::CheckpointInfo> RunCheckpoints::load_latest() {
  std::optional<dist::CheckpointInfo> loaded = checkpointer_.load_latest();
  if (loaded) saved_step_ = loaded->step;
  return loaded;
}

void RunCheckpoints::observe(const train::Evaluation& evaluation) {
  scored_step_ = evaluation.step;
  score_.reset();
  if (options_.best_metric == "loss") score_ = evaluation.loss;
  if (const auto found = evaluation.metrics.find(options_.best_metric); found != evaluation.metrics.end()) {
    score_ = found->second;
  }
  if (!score_ || !is_better(*score_)) return;
  best_["score"] = full({}, *score_, {.dtype = DType::f64});
  best_step_ = evaluation.step;
}

bool RunCheckpoints::is_better(double score) const {
  if (best_.empty()) return !std::isnan(score);
  const auto best = best_.at("score").item<double>();
  return higher_is_better(options_) ? score > best : score < best;
}

bool RunCheckpoints::is_due(int64_t step, bool is_last) const {
  if (options_.every == 0) return false;
  return is_last || step == best_step_ || (options_.every && step % *options_.every == 0);
}

void RunCheckpoints::save(int64_t step) {
  if (step == saved_step_) return;
  checkpointer_.save(step, {.score = step == scored_step_ ? score_ : std::nullopt, .metadata = options_.metadata});
  saved_step_ = step;
}

}  // namespace tessera::detail
