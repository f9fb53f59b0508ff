#pragma once

#include <functional>
#include <vector>

#include "distributed/parallel_state.h"

namespace tessera::detail {

/// Takes the model's output for a micro-batch, on the last stage. In training it returns the loss to differentiate.
using OutputHandler = std::function<Tensor(const Tensor& output, int micro_batch)>;

/// A forward pass without a pipeline.
Tensor run_whole_model(nn::ModuleBase& model, const data::Batch& batch, const dist::PassOptions& options);

/// Runs this stage's passes over the micro-batches in the order of the schedule: forward, and backward if `trains`.
void run_schedule(const ParallelState& state, const std::vector<data::Batch>& micro_batches,
                  const dist::PassOptions& options, bool trains, const OutputHandler& on_output);

}  // namespace tessera::detail
