#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>

#include "trainer.h"

namespace tessera::train {

/// A folder for one run's files. As a callback, it writes each step and each evaluation to metrics.jsonl.
class RunDirectory final : public Callback {
 public:
  /// Creates the folder. Throws InputError if it holds a run or cannot be written.
  explicit RunDirectory(std::filesystem::path path);
  /// Throws InputError if `path` is a file or holds a run. Creates nothing.
  static void check_unused(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }

  /// Writes model.safetensors.
  void save_model(const nn::ModuleBase& model, DType dtype = DType::f32, const Metadata& metadata = {}) const;
  /// Writes summary.json.
  void save_summary(const FitResult& result) const;

  void on_step(const StepReport& report) override;
  void on_evaluation(const Evaluation& evaluation) override;

 private:
  struct CloseFile {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  void append(const std::string& line);

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, CloseFile> metrics_;
};

}  // namespace tessera::train
