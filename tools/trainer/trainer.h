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
  int64_t sent_bytes = 0;   ///< In steps, without evaluation and checkpoints.
};

struct FitResult {
  int64_t first_step = 0;  ///< Steps taken before this call.
  int64_t steps = 0;       ///< In all, skipped or not.
  // The rest describes this call.
  int64_t skipped_steps = 0;
  int64_t samples = 0;
  double loss = 0;     ///< Of the last step; NaN if there was none.
  double seconds = 0;  ///< In steps, without evaluation.
  std::optional<Evaluation> evaluation{};
  std::vector<RankUsage> ranks{};
  int signal = 0;  ///< The one that ended the run early, if any.
};

/// Trains a model on the device that it is on. The model, the optimizer and the callbacks must outlive the Trainer.
///
///     train::Trainer trainer(net, optimizer, train::classification(), {.epochs = 3});
///     trainer.fit(train_loader, test_loader);
class Trainer {
 public:
  /// Gives the model the precision and the recomputation that the options ask for.
  Trainer(nn::ModuleBase& model, optim::Optimizer& optimizer, Task task, const TrainerOptions& options = {});
  /// For a model that is spread over ranks. Every rank makes the same calls, with loaders that are sharded over the
  /// mesh's data axis, and hears of the same numbers. For fp64 or half weights, cast the model before spreading it.
  Trainer(dist::Parallel& parallel, optim::Optimizer& optimizer, Task task, const TrainerOptions& options = {});
  ~Trainer();
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  /// Callbacks run in the order added.
  void add_callback(Callback& callback);

  /// Loads the newest checkpoint, from any layout, and moves to its step. Unset if there is none.
  std::optional<dist::CheckpointInfo> resume();

  /// Trains from `step()` to the end of the run, with the loader moved to that step. Throws if the loss stays NaN or
  /// the weights end up not finite. A failure that leaves the weights whole is thrown on every rank, after a
  /// checkpoint.
  FitResult fit(data::DataLoader& train_loader);
  FitResult fit(data::DataLoader& train_loader, data::DataLoader& test_loader);
  /// For callbacks: makes `fit` evaluate and return after the step that is running. Another `fit` carries on.
  void stop();

  /// Steps taken.
  int64_t step() const;
  /// Null unless the loss or a layer is scaled.
  optim::GradScaler* scaler() const;
  /// Null without `average_decay`.
  optim::WeightAverage* average() const;
  /// For adding state of your own. Null without a folder for checkpoints.
  dist::Checkpointer* checkpointer() const;

 private:
  friend struct detail::TrainerAccess;
  class Loop;
  std::optional<dist::Parallel> alone_;  ///< For a model that is not spread.
  std::unique_ptr<Loop> loop_;
};

}  // namespace tessera::train
