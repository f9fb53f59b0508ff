#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "autograd/engine/backward.h"
#include "distributed/parallel/parallel_state.h"
#include "distributed/pipeline/mailbox.h"

namespace tessera::detail {

/// The autograd graph of one micro-batch in one chunk, which the forward pass leaves for the backward pass.
class ChunkGraph {
 public:
  /// Returns the chunk's inputs, with history where the sender's had it. If `widens`, 16-bit ones get f32 gradients.
  std::vector<Tensor> make_inputs(Message message, bool widens);
  /// Keeps their histories, and not their values.
  void keep_outputs(const std::vector<Tensor>& outputs);

  /// Takes a gradient, or none, for each output, frees the graph, and returns the same for each input.
  std::vector<Tensor> backward(std::vector<Array> output_grads, const BackwardOptions& options);
  /// The same for the last chunk, whose output is the loss.
  std::vector<Tensor> backward_from_loss(const BackwardOptions& options);

 private:
  std::vector<Tensor> take_input_grads();

  std::shared_ptr<std::vector<Tensor>> input_grads_;
  std::vector<Tensor> outputs_;
};

/// What the stage with the last chunk does with the model's output for each micro-batch.
struct OutputHandler {
  /// Runs users' functions as a part of the forward pass, so they may use the stage's weights.
  std::function<Tensor(const Tensor& output, int micro_batch)> apply;
  /// In training, turns that result into the loss to differentiate. The pass has ended, so it may wait for other ranks.
  std::function<Tensor(const Tensor& result, int micro_batch)> weigh{};
};

std::vector<Tensor> side_inputs_of(const data::Batch& batch, const dist::PassOptions& options);

/// Runs a forward pass without a pipeline.
Tensor run_whole_model(nn::ModuleBase& model, const data::Batch& batch, const dist::PassOptions& options);

/// Runs this stage's passes over the micro-batches in the order of the schedule: forward, and backward if `trains`.
void run_schedule(const ParallelState& state, const std::vector<data::Batch>& micro_batches,
                  const dist::PassOptions& options, bool trains, const OutputHandler& on_output);

}  // namespace tessera::detail
