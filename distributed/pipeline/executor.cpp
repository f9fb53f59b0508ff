// The pipeline executor. Each stage runs its list of the Schedule in order; without a pipeline axis there is one stage
// with one chunk, and no messages. On a stage, each pair of a chunk and a micro-batch goes through these states:
//
//   pending    Its forward pass has not run. The receive of its inputs may have been posted.
//   in flight  Forward has run, and its outputs are being sent or are the loss. `in_flight_` holds its ChunkGraph, and
//              so its activations. An evaluation skips this state.
//   deferred   Backward has run as far as the inputs, whose gradients are being sent. `deferred_` holds what the
//              weights' gradients need. Only a backward pass that is split has this state.
//   done       The weights have their gradients, and the graph has been freed.
//
// Invariants:
// - The Schedule has proved that each action occurs once, that backward follows forward on the same stage, and that no
//   stage waits forever. The executor therefore checks none of this, and `in_flight_` is empty at the end.
// - An action takes at most one message and sends at most one. All stages start their messages in one global order,
//   which is what keeps a GPU from deadlocking; mailbox.h has the argument.
// - All gradient peers run the same actions, on empty micro-batches if need be, so their collectives match.
// - A chunk runs backward for its micro-batches in ascending order, so its gradients may be reduced during the last.
//   Its weight passes follow in the same order, so each one completes the oldest deferred pass.

#include "distributed/pipeline/executor.h"

#include <algorithm>
#include <map>
#include <utility>

#include "autograd/engine/deferred_gradients.h"
#include "autograd/engine/higher_order.h"
#include "autograd/engine/node.h"
#include "autograd/engine/tape.h"
#include "autograd/modes.h"
#include "core/dispatch/context.h"
#include "core/dispatch/replica.h"
#include "core/errors/fail.h"
#include "distributed/pipeline/pipeline.h"
#include "optim/scale_table.h"

namespace tessera::detail {
namespace {

using data::Batch;

class Executor {
 public:
  Executor(const ParallelState& state, const std::vector<Batch>& micro_batches, const dist::PassOptions& options,
           bool trains, const OutputHandler& on_output)
      : state_(state),
        pipeline_(*state.pipeline),
        micro_batches_(micro_batches),
        options_(options),
        on_output_(on_output),
        schedule_(pipeline_.schedule(static_cast<int>(micro_batches.size()), trains)),
        widens_gradients_(dynamic_cast<const optim::LayerScaler*>(options.scaler) != nullptr),
        may_defer_(trains ? pipeline_.deferring_chunks() : std::vector<bool>()),
        mailbox_(state.mesh.pipeline(), schedule_, pipeline_.formats(), signatures()) {}

  void run() {
    for (const Action& action : schedule_.actions(state_.mesh.pipeline().rank())) {
      std::optional<Message> message = mailbox_.receive(action);
      if (action.pass == Pass::forward) {
        forward(action, std::move(message));
      } else if (action.pass == Pass::backward) {
        backward(action, std::move(message));
      } else if (DeferredGradients& waiting = deferred_[action.chunk]; waiting.size() > 0) {
        waiting.complete_oldest();
      }
    }
    mailbox_.finish();
  }

 private:
  /// All that the shapes and dtypes at a cut are taken to depend on. Every stage has the batch, so all agree.
  std::vector<std::string> signatures() const {
    std::vector<std::string> all;
    if (!pipeline_.is_cut()) return all;
    for (const Batch& batch : micro_batches_) {
      all.push_back(text("{} {} {} {} {} {}", batch[0].shape(), batch[0].dtype(),
                         options_.autocast.value_or(DType::f32), state_.model->is_training(),
                         schedule_.workload().has_backward, widens_gradients_));
      for (const Tensor& side : side_inputs_of(batch, options_)) {
        all.back() += side.defined() ? text(" {} {}", side.shape(), side.dtype()) : " none";
      }
    }
    return all;
  }

  void forward(const Action& action, std::optional<Message> message) {
    const Batch& batch = micro_batches_[action.micro_batch];
    const SamplePositionGuard position(batch.position());
    const ScopedValue samples(replica_state().micro_batch_size, batch.size());
    const AutocastGuard autocast(options_.autocast ? options_.autocast : autocast_dtype());
    // The mean of nothing is NaN, which is no anomaly.
    const DetectAnomalyGuard anomalies(context().detect_anomalies && batch.size() > 0);

    ChunkGraph graph;
    std::vector<Tensor> outputs;
    if (pipeline_.is_cut()) {
      if (message) context().random.draws_by_module = std::move(message->format.draws);
      begin_forward(*state_.engine, action.chunk);
      outputs = pipeline_.run_chunk(
          action.chunk, message ? graph.make_inputs(std::move(*message), widens_gradients_) : std::vector{batch[0]},
          side_inputs_of(batch, options_));
    } else {
      outputs = {run_whole_model(*state_.model, batch, options_)};
    }

    const std::optional<Action> next = schedule_.consumer(action);
    if (next) {
      mailbox_.send(*next, outputs);
    } else if (outputs.size() == 1) {
      outputs = {on_output_.apply(outputs[0], action.micro_batch)};
    } else {
      fail("pipeline: the last segment returned {} tensors where one is needed", outputs.size());
    }
    if (pipeline_.is_cut()) end_forward(*state_.engine);
    if (!schedule_.workload().has_backward) return;
    if (!next) outputs = {on_output_.weigh(outputs[0], action.micro_batch)};
    graph.keep_outputs(outputs);
    in_flight_[{action.chunk, action.micro_batch}] = std::move(graph);
  }

  void backward(const Action& action, std::optional<Message> message) {
    ChunkGraph graph = std::move(in_flight_.extract({action.chunk, action.micro_batch}).mapped());
    BackwardOptions how;
    if (may_defer_[action.chunk] && schedule_.defers_weights(action)) how.deferred = &deferred_[action.chunk];
    if (options_.scaler != nullptr && ScalerAccess::table(*options_.scaler).is_enabled()) {
      how.scaling = &ScalerAccess::table(*options_.scaler);
      how.scaling->share_among(groups_of(state_.mesh).gradient_peers.size());
      if (message) how.seed_scale = how.scaling->scale_of(nullptr, state_.mesh.pipeline().device());
    }
    const bool is_last = action.micro_batch + 1 == std::ssize(micro_batches_);
    prepare_backward(*state_.engine, action.chunk, is_last && !state_.defers_sync);
    const std::vector<Tensor> grads =
        message ? graph.backward(std::move(message->arrays), how) : graph.backward_from_loss(how);
    if (const std::optional<Action> previous = schedule_.consumer(action)) mailbox_.send(*previous, grads);
  }

  const ParallelState& state_;
  Pipeline& pipeline_;
  const std::vector<Batch>& micro_batches_;
  const dist::PassOptions& options_;
  const OutputHandler& on_output_;
  const Schedule& schedule_;
  /// Gradients cross a cut at the loss scale, where 16 bits may not hold what the layers' own scales have rescued.
  bool widens_gradients_;
  std::vector<bool> may_defer_;  ///< By chunk.
  Mailbox mailbox_;
  std::map<std::pair<int, int>, ChunkGraph> in_flight_;  ///< By chunk and micro-batch.
  std::map<int, DeferredGradients> deferred_;            ///< By chunk.
};

}  // namespace

// The inputs hang from a node that keeps their gradients. Leaves would not do: their gradients are always f32, and they
// cannot be edited in place.
std::vector<Tensor> ChunkGraph::make_inputs(Message message, bool widens) {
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

void ChunkGraph::keep_outputs(const std::vector<Tensor>& outputs) {
  outputs_.resize(outputs.size());
  std::ranges::transform(outputs, outputs_.begin(), [](const Tensor& output) {
    if (!output.defined()) return output;
    return with_history(Array::unallocated(output.shape(), output.dtype(), output.device()), gradient_edge(output));
  });
}

std::vector<Tensor> ChunkGraph::backward(std::vector<Array> output_grads, const BackwardOptions& options) {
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

std::vector<Tensor> ChunkGraph::backward_from_loss(const BackwardOptions& options) {
  run_backward(outputs_, {Tensor()}, options);
  return take_input_grads();
}

std::vector<Tensor> ChunkGraph::take_input_grads() {
  outputs_.clear();
  return input_grads_ == nullptr ? std::vector<Tensor>() : std::move(*input_grads_);
}

std::vector<Tensor> side_inputs_of(const Batch& batch, const dist::PassOptions& options) {
  return options.side_inputs ? options.side_inputs(batch) : std::vector<Tensor>();
}

Tensor run_whole_model(nn::ModuleBase& model, const Batch& batch, const dist::PassOptions& options) {
  if (options.forward) return options.forward(batch);
  if (options.side_inputs) {
    auto* segmented = dynamic_cast<nn::Segmented*>(&model);
    if (segmented == nullptr) fail("Parallel: only an nn::Segmented model takes side_inputs; set forward instead");
    return (*segmented)(batch[0], options.side_inputs(batch));
  }
  auto* module = dynamic_cast<nn::Module*>(&model);
  if (module == nullptr) fail("Parallel: the model does not map one tensor to one tensor; set PassOptions::forward");
  return (*module)(batch[0]);
}

void run_schedule(const ParallelState& state, const std::vector<Batch>& micro_batches, const dist::PassOptions& options,
                  bool trains, const OutputHandler& on_output) {
  if (options.forward && state.pipeline->is_cut()) {
    fail("pipeline: PassOptions::forward cannot be cut into stages; leave it unset, and the model's segments are run");
  }
  const GradModeGuard history(trains);
  state.pipeline->buffers().keep_during([&] { Executor(state, micro_batches, options, trains, on_output).run(); });
}

}  // namespace tessera::detail
