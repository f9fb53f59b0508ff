#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "../../autograd/graph.h"
#include "../../optim/grad_scaler.h"
#include "../../optim/schedule.h"

namespace tessera::train {

/// fp64 and fp32 use that type throughout. bf16 and fp16 are autocast over f32 weights, and fp16 also scales the loss.
enum class Precision : uint8_t { fp64, fp32, bf16, fp16 };

/// graph records the step and replays it, as `tessera::graph` does.
enum class Mode : uint8_t { eager, graph };

struct CheckpointOptions {
  std::filesystem::path folder{};  ///< Empty: no checkpoints.
  /// Saves after every so many steps, as well as the last step and the best. With 0 only an early end saves.
  std::optional<int64_t> every{};
  int keep_last = 3;  ///< Beside the best. 0 keeps all.
  /// What the best evaluation is chosen by: "loss", a metric of the task, or either with "average_" in front.
  std::string best_metric = "top1";
  Metadata metadata{};
  /// Unset, the highest value is best unless the metric's name ends in "loss".
  std::optional<bool> higher_is_better{};
};

struct TrainerOptions {
  /// The length of the run. Set at most one; with neither it is one epoch.
  std::optional<int64_t> epochs{};
  std::optional<int64_t> steps{};
  optim::Schedule schedule{};  ///< Unset, the optimizer's rates are left alone.

  /// Runs this rank's share of each batch in parts of at most this size, and adds up their gradients.
  std::optional<int64_t> micro_batch_size{};
  std::optional<double> clip_norm{};
  bool clip_per_group = false;

  Precision precision = Precision::fp32;
  /// For bf16 and fp16: stores the weights in that type, beside f32 masters.
  bool half_weights = false;
  optim::GradScalerOptions loss_scaler{};  ///< Used with fp16.
  /// Used when it names a layer or is automatic. With fp16, an unset `loss` is `loss_scaler`.
  optim::LayerScalerOptions layer_scaler = optim::LayerScalerOptions();  // Braces draw a false warning from g++ 12.
  /// Recomputes the modules of an `nn::Segmented` model's layers. For other models, see `set_recompute`.
  bool recompute = false;
  bool detect_anomaly = false;

  /// Evaluates after every so many steps, as well as at the end.
  std::optional<int64_t> eval_every{};
  /// The most batches that an evaluation takes. 0 turns evaluation off.
  std::optional<int64_t> eval_batches{};

  /// How many steps' results are read from the device at once. Unset, it is 32 on a GPU and 1 on a CPU.
  std::optional<int64_t> report_every{};
  /// The run fails once this many losses in a row are not finite. 0 never stops it.
  int64_t nan_patience = 10;

  /// Keeps a moving average of the weights. Evaluations score it too, as "average_loss" and "average_" + each metric.
  std::optional<double> average_decay{};
  CheckpointOptions checkpoints{};
  /// During `fit`, the signals of `dist::InterruptGuard` end the run at the next report, saved and not evaluated.
  bool stop_on_signal = false;

  Mode mode = Mode::eager;  ///< `detect_anomaly` overrides it.
  GraphOptions graph{};
};

}  // namespace tessera::train
