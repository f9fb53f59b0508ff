#pragma once

#include <memory>
#include <vector>

#include "autograd/engine/backward.h"
#include "distributed/pipeline/message.h"

namespace tessera::detail {

/// One micro-batch's way through one chunk: what its forward pass leaves for its backward pass.
class Passage {
 public:
  /// The chunk's inputs, with history where the sender's had it. If `widens`, 16-bit ones collect f32 gradients.
  std::vector<Tensor> enter(Message message, bool widens);
  void leave(std::vector<Tensor> outputs) { outputs_ = std::move(outputs); }

  /// Takes a gradient, or none, for each output, frees the graph, and gives the same for each input.
  std::vector<Tensor> backward(std::vector<Array> output_grads, const BackwardOptions& options);
  /// The same for the last chunk, whose output is the loss.
  std::vector<Tensor> backward_from_loss(const BackwardOptions& options);

 private:
  std::vector<Tensor> take_input_grads();

  std::shared_ptr<std::vector<Tensor>> input_grads_;
  std::vector<Tensor> outputs_;
};

}  // namespace tessera::detail
