#pragma once

#include <functional>
#include <vector>

#include "distributed/parallel/parallel_state.h"

namespace tessera::detail {

/// What the last stage does with the model's output for each micro-batch.
struct OutputHandler {
  /// Runs users' functions as a part of the forward pass, so they may use the stage's weights.
  std::function<Tensor(const Tensor& output, int micro_batch)> apply;
  /// In training, turns that result into the loss to differentiate. The pass has ended, so it may wait for other ranks.
  std::function<Tensor(const Tensor& result, int micro_batch)> weigh{};
};

/// A forward pass without a pipeline.
Tensor run_whole_model(nn::ModuleBase& model, const data::Batch& batch, const dist::PassOptions& options);

/// Runs this stage's passes over the micro-batches in the order of the schedule: forward, and backward if `trains`.
void run_schedule(const ParallelState& state, const std::vector<data::Batch>& micro_batches,
                  const dist::PassOptions& options, bool trains, const OutputHandler& on_output);

}  // namespace tessera::detail
