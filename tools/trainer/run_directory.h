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
  /// Every rank of the run makes the same calls, and the first one writes.
  dist::ProcessGroup group{};
  /// Carries on the folder's run, if it has one, from this step. What was logged of later steps is dropped, and
  /// summary.json is removed, when the run first writes.
  std::optional<int64_t> resume_from{};
};

/// A folder for one run's files. As a callback, it writes each step and each evaluation to metrics.jsonl, and the
/// speed, which no run repeats, to throughput.jsonl.
class RunDirectory final : public Callback {
 public:
  /// Creates the folder. Throws InputError if it cannot be written, or holds a run that is not being resumed.
  explicit RunDirectory(std::filesystem::path path, const RunDirectoryOptions& options = {});
  ~RunDirectory() override;
  /// Throws InputError if `path` is a file or holds a run. Creates nothing.
  static void check_unused(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }

  /// Writes model.safetensors.
  void save_model(const nn::ModuleBase& model, DType dtype = DType::f32, const Metadata& metadata = {}) const;
  /// Writes summary.json, which marks the run as finished.
  void save_summary(const FitResult& result) const;

  void on_step(const StepReport& report) override;
  void on_evaluation(const Evaluation& evaluation) override;
  void on_checkpoint(int64_t step) override;

 private:
  void take_over() const;

  std::filesystem::path path_;
  dist::ProcessGroup group_;
  std::unique_ptr<detail::MetricsFile> metrics_;  ///< Only on the first rank.
  std::unique_ptr<detail::MetricsFile> throughput_;
};

}  // namespace train
}  // namespace tessera
