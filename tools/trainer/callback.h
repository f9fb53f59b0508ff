#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace tessera::train {

struct RunPlan {
  int64_t first_step = 0;  ///< Steps already taken.
  int64_t steps = 0;       ///< In all.
  int64_t steps_per_epoch = 0;
};

/// One optimizer step, skipped or not.
struct StepReport {
  int64_t step = 0;  ///< From 1.
  int64_t samples = 0;
  double loss = 0;  ///< The mean over the global batch, unscaled.
  double lr = 0;    ///< Of the first parameter group.
  bool skipped = false;
  std::optional<double> grad_norm{};   ///< Where gradients are clipped or scaled.
  std::optional<double> loss_scale{};  ///< The one that the step used.
  double seconds = 0;                  ///< The mean over the steps that were reported together.
};

struct Evaluation {
  int64_t step = 0;
  int64_t samples = 0;
  double loss = 0;
  std::map<std::string, double> metrics{};
};

/// Hears of a run. Override what you need; an exception ends the run.
class Callback {
 public:
  Callback() = default;
  virtual ~Callback() = default;
  Callback(const Callback&) = delete;
  Callback& operator=(const Callback&) = delete;

  virtual void on_begin(const RunPlan& /*plan*/) {}
  /// Straight after a step has been queued on the device: the place to use its weights and gradients.
  virtual void on_update(int64_t /*step*/) {}
  /// Once for each step, in order. Results are read in batches, so on a GPU the weights have moved on by then.
  virtual void on_step(const StepReport& /*report*/) {}
  /// After the reports of all steps before it.
  virtual void on_evaluation(const Evaluation& /*evaluation*/) {}
  /// Before the state is copied for a checkpoint, and after all reports up to its step.
  virtual void on_checkpoint(int64_t /*step*/) {}
  /// Not called when the run fails.
  virtual void on_end() {}
};

}  // namespace tessera::train
