#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace tessera::train {

struct RunPlan {
  int64_t first_step = 0;  ///< The number of steps already taken.
  int64_t steps = 0;       ///< The total number of steps in the run.
  int64_t steps_per_epoch = 0;
};

/// Describes one optimizer step, which may have been skipped.
struct StepReport {
  int64_t step = 0;  ///< Counts from 1.
  int64_t samples = 0;
  double loss = 0;  ///< The mean over the global batch, unscaled.
  double lr = 0;    ///< The learning rate of the first parameter group.
  bool skipped = false;
  std::optional<double> grad_norm{};   ///< Set if gradients are clipped or scaled.
  std::optional<double> loss_scale{};  ///< The scale that the step used.
  double seconds = 0;                  ///< The mean time of the steps that were reported together.
};

struct Evaluation {
  int64_t step = 0;
  int64_t samples = 0;
  double loss = 0;
  std::map<std::string, double> metrics{};
};

/// Receives the events of a training run. Override the methods that you need. An exception ends the run.
class Callback {
 public:
  Callback() = default;
  virtual ~Callback() = default;
  Callback(const Callback&) = delete;
  Callback& operator=(const Callback&) = delete;

  virtual void on_begin(const RunPlan& /*plan*/) {}
  /// Called as soon as a step is queued on the device. Use the step's weights and gradients here.
  virtual void on_update(int64_t /*step*/) {}
  /// Called once for each step, in order. On a GPU results are read in batches, so later steps may already have run.
  virtual void on_step(const StepReport& /*report*/) {}
  /// Called after `on_step` for all the steps before the evaluation.
  virtual void on_evaluation(const Evaluation& /*evaluation*/) {}
  /// Called before the state is copied for a checkpoint, and after `on_step` for all steps up to `step`.
  virtual void on_checkpoint(int64_t /*step*/) {}
  /// Called at the end of the run, unless it fails.
  virtual void on_end() {}
};

}  // namespace tessera::train
