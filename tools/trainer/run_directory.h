#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "trainer.h"

namespace tessera {

namespace detail {
class MetricsFile;
}  // namespace detail

namespace train {

struct RunDirectoryOptions {
  /// Every rank of this group makes the same calls, and the first rank writes.
  dist::ProcessGroup group{};
  /// Resumes the folder's run, if it has one, from this step. The first write then drops the logs of later steps and
  /// removes summary.json.
  std::optional<int64_t> resume_from{};
  /// For a language model, the sequence length. Throughput is then also given as `tokens_per_second`.
  std::optional<int64_t> tokens_per_sample{};
};

/// A folder for one run's files. As a callback, it logs steps and evaluations to metrics.jsonl. Timings are not
/// reproducible, so they go to throughput.jsonl.
class RunDirectory final : public Callback {
 public:
  /// Creates the folder. Throws InputError if it cannot be written, or holds a run that is not being resumed. A job
  /// that `RunOptions::max_restarts` has restarted continues the folder that it had.
  explicit RunDirectory(std::filesystem::path path, const RunDirectoryOptions& options = {});
  ~RunDirectory() override;
  /// Throws InputError if `path` is a file or holds a run. It creates nothing.
  static void check_unused(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }

  /// Writes model.safetensors.
  void save_model(const nn::ModuleBase& model, DType dtype = DType::f32, const Metadata& metadata = {}) const;
  /// Writes summary.json, which marks the run as finished.
  void save_summary(const FitResult& result) const;

  void on_begin(const RunPlan& plan) override;
  void on_step(const StepReport& report) override;
  void on_evaluation(const Evaluation& evaluation) override;
  void on_checkpoint(int64_t step) override;

 private:
  void take_over() const;

  std::filesystem::path path_;
  dist::ProcessGroup group_;
  std::optional<int64_t> tokens_per_sample_;
  std::unique_ptr<detail::MetricsFile> metrics_;  ///< Only on the first rank.
  std::unique_ptr<detail::MetricsFile> throughput_;
};

}  // namespace train
}  // namespace tessera
