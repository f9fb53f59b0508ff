#pragma once

#include <filesystem>
#include <fstream>
#include <string>

#include "callback.h"

namespace tessera::train {

/// Writes scalars to a new TensorBoard event file in a folder. As a callback, it logs each step under train/ and each
/// evaluation under test/. With several ranks, create it on only one of them.
class TensorBoard final : public Callback {
 public:
  /// Creates the folder. Throws InputError if it cannot be written.
  explicit TensorBoard(const std::filesystem::path& folder);

  void add_scalar(const std::string& tag, double value, int64_t step);
  void flush();

  /// Tells TensorBoard to discard earlier files' events for the steps that a resumed run will repeat.
  void on_begin(const RunPlan& plan) override;
  void on_step(const StepReport& report) override;
  void on_evaluation(const Evaluation& evaluation) override;

 private:
  void write_event(int64_t step, const std::string& content);

  std::filesystem::path path_;
  std::ofstream file_;
};

}  // namespace tessera::train
