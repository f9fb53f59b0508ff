#include "distributed/pipeline/executor.h"

#include <algorithm>
#include <map>

#include "autograd/engine.h"
#include "autograd/modes.h"
#include "autograd/node.h"
#include "core/context.h"
#include "core/fail.h"
#include "distributed/pipeline/pipeline.h"
#include "optim/scale_table.h"

namespace tessera::detail {
namespace {

using data::Batch;
using Gradients = std::vector<Tensor>;

/// The tensors of a message. Those that had history hang from a node that leaves their gradients in `grads`. Leaves
/// would not do: their gradients are always f32, and they cannot be edited in place.
std::vector<Tensor> enter_graph(Mailbox::Message message, const std::shared_ptr<Gradients>& grads, bool widens) {
  const std::shared_ptr<Node> node = Node::create("receive");
  std::vector<Tensor> tensors;
  std::vector<size_t> places;
  for (size_t index = 0; index < message.arrays.size(); ++index) {
    const Tensor& tensor = tensors.emplace_back(wrap(std::move(message.arrays[index])));
    if (!message.format.tensors[index].requires_grad) continue;
    impl_of(tensor).history = {node, places.size()};
    node->outputs.push_back({tensor.shape(), widens ? compute_type(tensor.dtype()) : tensor.dtype(), tensor.device()});
    places.push_back(index);
  }
  grads->resize(tensors.size());
  node->backward = [grads, places](Backward& pass) {
    for (size_t output = 0; output < places.size(); ++output) (*grads)[places[output]] = wrap(pass.grad(output));
  };
  return tensors;
}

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
        mailbox_(state.mesh.pipeline(), schedule_, pipeline_.formats(), signatures()) {}

  void run() {
    const std::vector<Action>& actions = schedule_.actions(state_.mesh.pipeline().rank());
    for (size_t index = 0; index < actions.size(); ++index) {
      const Action& action = actions[index];
      std::optional<Mailbox::Message> message;
      if (schedule_.producer(action)) message = mailbox_.receive(action);
      // The next message travels during this action, unless it may be waiting for this action's result.
      if (index + 1 < actions.size() && actions[index + 1].micro_batch != action.micro_batch) {
        mailbox_.prefetch(actions[index + 1]);
      }
      if (action.pass == Pass::forward) {
        forward(action, std::move(message));
      } else {
        backward(action, std::move(message));
      }
    }
    mailbox_.finish();
  }

 private:
  /// What a forward pass leaves for its backward pass.
  struct Pending {
    std::shared_ptr<Gradients> input_grads;
    std::vector<Tensor> outputs;
  };

  /// All that the shapes and dtypes at a cut are taken to depend on. Every stage has the batch, so all agree.
  std::vector<std::string> signatures() const {
    std::vector<std::string> all;
    if (!pipeline_.is_cut()) return all;
    for (const Batch& batch : micro_batches_) {
      all.push_back(text("{} {} {} {} {} {}", batch[0].shape(), batch[0].dtype(),
                         options_.autocast.value_or(DType::f32), state_.model->is_training(),
                         schedule_.workload().has_backward, widens_gradients_));
    }
    return all;
  }

  Tensor run_whole_model(const Batch& batch) const {
    if (options_.forward) return options_.forward(batch);
    auto* module = dynamic_cast<nn::Module*>(state_.model);
    if (module == nullptr) fail("Parallel: the model does not map one tensor to one tensor; set PassOptions::forward");
    return (*module)(batch[0]);
  }

  void forward(const Action& action, std::optional<Mailbox::Message> message) {
    const Batch& batch = micro_batches_[action.micro_batch];
    const SamplePositionGuard position(batch.position());
    const AutocastGuard autocast(options_.autocast ? options_.autocast : autocast_dtype());
    // The mean of nothing is NaN, and no fault.
    const DetectAnomalyGuard anomalies(context().detect_anomalies && batch.size() > 0);

    Pending pending;
    if (pipeline_.is_cut()) {
      std::vector<Tensor> inputs{batch[0]};
      if (message) {
        context().random.draws_by_module = std::move(message->format.draws);
        pending.input_grads = std::make_shared<Gradients>();
        inputs = enter_graph(std::move(*message), pending.input_grads, widens_gradients_);
      }
      begin_forward(*state_.engine, action.chunk);
      pending.outputs = pipeline_.run_chunk(action.chunk, std::move(inputs));
    } else {
      pending.outputs = {run_whole_model(batch)};
    }

    if (const std::optional<Action> next = schedule_.consumer(action)) {
      mailbox_.send(*next, pending.outputs);
    } else if (pending.outputs.size() == 1) {
      pending.outputs = {on_output_(pending.outputs[0], action.micro_batch)};
    } else {
      fail("pipeline: the last segment returned {} tensors where one is needed", pending.outputs.size());
    }
    if (pipeline_.is_cut()) end_forward(*state_.engine);
    if (schedule_.workload().has_backward) pending_[{action.chunk, action.micro_batch}] = std::move(pending);
  }

  void backward(const Action& action, std::optional<Mailbox::Message> message) {
    Pending pending = std::move(pending_.extract({action.chunk, action.micro_batch}).mapped());
    BackwardOptions how;
    if (options_.scaler != nullptr && ScalerAccess::table(*options_.scaler).is_enabled()) {
      how.scaling = &ScalerAccess::table(*options_.scaler);
      if (message) how.seed_scale = how.scaling->scale_of(nullptr, state_.mesh.pipeline().device());
    }

    std::vector<Tensor> roots;
    Gradients seeds;
    for (size_t index = 0; index < pending.outputs.size(); ++index) {
      if (message && !message->arrays[index].defined()) continue;
      roots.push_back(std::move(pending.outputs[index]));
      seeds.push_back(message ? wrap(std::move(message->arrays[index])) : Tensor());
    }
    if (!roots.empty()) {
      const bool is_last = action.micro_batch + 1 == std::ssize(micro_batches_);
      prepare_backward(*state_.engine, action.chunk, is_last && !state_.defers_sync);
      run_backward(roots, seeds, how);
    }
    if (const std::optional<Action> previous = schedule_.consumer(action)) {
      mailbox_.send(*previous, *pending.input_grads);
    }
  }

  const ParallelState& state_;
  Pipeline& pipeline_;
  const std::vector<Batch>& micro_batches_;
  const dist::PassOptions& options_;
  const OutputHandler& on_output_;
  const Schedule& schedule_;
  /// Gradients cross a cut at the loss scale, where 16 bits may not hold what the layers' own scales have rescued.
  bool widens_gradients_;
  Mailbox mailbox_;
  std::map<std::pair<int, int>, Pending> pending_;
};

}  // namespace

void run_schedule(const ParallelState& state, const std::vector<Batch>& micro_batches, const dist::PassOptions& options,
                  bool trains, const OutputHandler& on_output) {
  if (options.forward && state.pipeline->is_cut()) {
    fail("pipeline: PassOptions::forward cannot be cut into stages; leave it unset, and the model's segments are run");
  }
  const GradModeGuard history(trains);
  Executor(state, micro_batches, options, trains, on_output).run();
}

}  // namespace tessera::detail
