#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "../../autograd/graph.h"
#include "../../optim/grad_scaler.h"
#include "../../optim/schedule.h"

namespace tessera::train {

/// fp64 and fp32 use that dtype throughout. bf16 and fp16 use autocast over f32 weights, and fp16 also scales the loss.
enum class Precision : uint8_t { fp64, fp32, bf16, fp16 };

/// `graph` records the step and replays it, as `tessera::graph` does.
enum class Mode : uint8_t { eager, graph };

struct CheckpointOptions {
  std::filesystem::path folder{};  ///< If empty, no checkpoints are saved.
  /// The steps between saves. The last and best steps are saved too. With 0, only a run that ends early saves.
  std::optional<int64_t> every{};
  int keep_last = 3;  ///< How many checkpoints to keep, besides the best. 0 keeps all.
  /// The metric that selects the best evaluation: "loss", a metric of the task, or either with the prefix "average_".
  std::string best_metric = "top1";
  Metadata metadata{};
  /// By default, higher is better unless the metric's name ends in "loss" or "perplexity".
  std::optional<bool> higher_is_better{};
};

struct TrainerOptions {
  /// The length of the run. Set `epochs` or `steps`, but not both. The default is one epoch.
  std::optional<int64_t> epochs{};
  std::optional<int64_t> steps{};
  optim::Schedule schedule{};  ///< By default, the optimizer's learning rates stay constant.

  /// Splits this rank's batch into micro-batches of at most this size, and accumulates their gradients.
  std::optional<int64_t> micro_batch_size{};
  std::optional<double> clip_norm{};
  bool clip_per_group = false;

  Precision precision = Precision::fp32;
  /// For bf16 and fp16: stores the weights in that type, beside f32 masters.
  bool half_weights = false;
  optim::GradScalerOptions loss_scaler{};  ///< Used with fp16.
  /// Used if it names a layer or is automatic. With fp16, its `loss` defaults to `loss_scaler`.
  optim::LayerScalerOptions layer_scaler = optim::LayerScalerOptions();  // Braces draw a false warning from g++ 12.
  /// Turns on activation checkpointing for an `nn::Segmented` model's layers. For other models, see `set_recompute`.
  bool recompute = false;
  bool detect_anomaly = false;

  /// Evaluates at this interval in steps, as well as at the end.
  std::optional<int64_t> eval_every{};
  /// The most batches in one evaluation. 0 turns evaluation off.
  std::optional<int64_t> eval_batches{};

  /// How many steps' results are read from the device at once. The default is 32 on a GPU and 1 on a CPU.
  std::optional<int64_t> report_every{};
  /// The run fails after this many consecutive losses that are not finite. 0 turns the check off.
  int64_t nan_patience = 10;

  /// Keeps a moving average of the weights. Evaluations also score it, under names with the prefix "average_".
  std::optional<double> average_decay{};
  CheckpointOptions checkpoints{};
  /// Makes the signals of `dist::InterruptGuard` stop `fit` at the next report. It then saves, but does not evaluate.
  bool stop_on_signal = false;

  Mode mode = Mode::eager;  ///< `detect_anomaly` overrides it.
  GraphOptions graph{};
  /// If false, graph mode frees the gradients after each update, so that they can share memory with the activations.
  /// Callbacks then cannot read them.
  bool keep_gradients = true;
};

}  // namespace tessera::train
