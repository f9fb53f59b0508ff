#include "distributed/pipeline/passage.h"

#include <utility>

#include "autograd/engine/node.h"

namespace tessera::detail {

// The inputs hang from a node that keeps their gradients. Leaves would not do: their gradients are always f32, and they
// cannot be edited in place.
std::vector<Tensor> Passage::enter(Message message, bool widens) {
  const std::shared_ptr<Node> node = Node::create("receive");
  std::vector<Tensor> inputs;
  std::vector<size_t> places;
  for (size_t index = 0; index < message.arrays.size(); ++index) {
    const Tensor& input = inputs.emplace_back(wrap(std::move(message.arrays[index])));
    if (input.defined()) impl_of(input).sharding = message.format.tensors[index].sharding;
    if (!message.format.tensors[index].requires_grad) continue;
    impl_of(input).history = {node, places.size()};
    node->outputs.push_back({input.shape(), widens ? compute_type(input.dtype()) : input.dtype(), input.device()});
    places.push_back(index);
  }
  input_grads_ = std::make_shared<std::vector<Tensor>>(inputs.size());
  node->backward = [grads = input_grads_, places](Backward& pass) {
    for (size_t output = 0; output < places.size(); ++output) (*grads)[places[output]] = wrap(pass.grad(output));
  };
  return inputs;
}

std::vector<Tensor> Passage::backward(std::vector<Array> output_grads, const BackwardOptions& options) {
  std::vector<Tensor> roots;
  std::vector<Tensor> seeds;
  for (size_t index = 0; index < outputs_.size(); ++index) {
    if (!output_grads[index].defined()) continue;
    roots.push_back(outputs_[index]);
    seeds.push_back(wrap(std::move(output_grads[index])));
  }
  run_backward(roots, seeds, options);
  return take_input_grads();
}

std::vector<Tensor> Passage::backward_from_loss(const BackwardOptions& options) {
  run_backward(outputs_, {Tensor()}, options);
  return take_input_grads();
}

std::vector<Tensor> Passage::take_input_grads() {
  outputs_.clear();
  return input_grads_ == nullptr ? std::vector<Tensor>() : std::move(*input_grads_);
}

}  // namespace tessera::detail
