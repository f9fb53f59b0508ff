#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "../../distributed/checkpoint.h"
#include "../../optim/weight_average.h"
#include "evaluate.h"

namespace tessera::detail {
struct TrainerAccess;
}  // namespace tessera::detail

namespace tessera::train {

struct RankUsage {
  int64_t peak_bytes = 0;   ///< The device allocator's peak: see `reset_peak_memory_stats`.
  int64_t state_bytes = 0;  ///< Weights, masters, gradients and optimizer state.
  int64_t sent_bytes = 0;   ///< Bytes sent during training steps, excluding evaluation and checkpoints.
};

struct FitResult {
  int64_t first_step = 0;  ///< Steps taken before this call.
  int64_t steps = 0;       ///< The total number of steps, including skipped ones.
  // The remaining fields describe this call only.
  int64_t skipped_steps = 0;
  int64_t samples = 0;
  double loss = 0;     ///< The last step's loss, or NaN if there was no step.
  double seconds = 0;  ///< Time in training steps, excluding evaluation.
  std::optional<Evaluation> evaluation{};
  std::vector<RankUsage> ranks{};
  int signal = 0;  ///< The signal that ended the run early, or 0.
};

/// Runs the training loop on the model's device. The model, the optimizer and the callbacks must outlive the Trainer.
///
///     train::Trainer trainer(net, optimizer, train::classification(), {.epochs = 3});
///     trainer.fit(train_loader, test_loader);
class Trainer {
 public:
  /// Applies the precision and recomputation options to the model.
  Trainer(nn::ModuleBase& model, optim::Optimizer& optimizer, Task task, const TrainerOptions& options = {});
  /// Trains a parallelised model. Every rank makes the same calls, with loaders sharded over the mesh's data axis, and
  /// its callbacks get the same numbers. For fp64 or half weights, cast the model before `parallelize`.
  Trainer(dist::Parallel& parallel, optim::Optimizer& optimizer, Task task, const TrainerOptions& options = {});
  ~Trainer();
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  /// Adds a callback. Callbacks run in the order in which they were added.
  void add_callback(Callback& callback);

  /// Loads the newest checkpoint, from any layout, and continues from its step. Returns nothing if there is none.
  /// In a job that `RunOptions::max_restarts` has restarted, the first `fit` does this by itself, but only for a
  /// checkpoint that the job saved.
  std::optional<dist::CheckpointInfo> resume();

  /// Trains from `step()` to the end of the run, after moving the loader to that step. Throws if the loss stays NaN or
  /// the final weights are not finite. A failure that leaves the weights intact is thrown on every rank, after saving a
  /// checkpoint.
  FitResult fit(data::DataLoader& train_loader);
  FitResult fit(data::DataLoader& train_loader, data::DataLoader& test_loader);
  /// Makes `fit` evaluate and return after the current step. Call it from a callback. Another `fit` continues the run.
  void stop();

  /// Returns the number of steps taken.
  int64_t step() const;
  /// Returns the scaler, or null if neither the loss nor a layer is scaled.
  optim::GradScaler* scaler() const;
  /// Returns the weight average, or null without `average_decay`.
  optim::WeightAverage* average() const;
  /// Returns the checkpointer, to which you can add your own state. It is null without a checkpoint folder.
  dist::Checkpointer* checkpointer() const;

 private:
  friend struct detail::TrainerAccess;
  class Loop;
  std::optional<dist::Parallel> alone_;  ///< Wraps a model that was not parallelised.
  std::unique_ptr<Loop> loop_;
};

}  // namespace tessera::train
