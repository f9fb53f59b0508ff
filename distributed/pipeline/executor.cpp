#include "distributed/pipeline/executor.h"

#include <map>

#include "autograd/modes.h"
#include "core/dispatch/context.h"
#include "core/dispatch/replica.h"
#include "core/errors/fail.h"
#include "distributed/pipeline/passage.h"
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
        mailbox_(state.mesh.pipeline(), schedule_, pipeline_.formats(), signatures()) {}

  void run() {
    for (const Action& action : schedule_.actions(state_.mesh.pipeline().rank())) {
      std::optional<Message> message = mailbox_.receive(action);
      if (action.pass == Pass::forward) {
        forward(action, std::move(message));
      } else {
        backward(action, std::move(message));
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
    }
    return all;
  }

  void forward(const Action& action, std::optional<Message> message) {
    const Batch& batch = micro_batches_[action.micro_batch];
    const SamplePositionGuard position(batch.position());
    const ScopedValue samples(replica_state().micro_batch_size, batch.size());
    const AutocastGuard autocast(options_.autocast ? options_.autocast : autocast_dtype());
    // The mean of nothing is NaN, and no fault.
    const DetectAnomalyGuard anomalies(context().detect_anomalies && batch.size() > 0);

    Passage passage;
    std::vector<Tensor> outputs;
    if (pipeline_.is_cut()) {
      if (message) context().random.draws_by_module = std::move(message->format.draws);
      begin_forward(*state_.engine, action.chunk);
      outputs = pipeline_.run_chunk(
          action.chunk, message ? passage.enter(std::move(*message), widens_gradients_) : std::vector{batch[0]});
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
    passage.leave(std::move(outputs));
    in_flight_[{action.chunk, action.micro_batch}] = std::move(passage);
  }

  void backward(const Action& action, std::optional<Message> message) {
    Passage passage = std::move(in_flight_.extract({action.chunk, action.micro_batch}).mapped());
    BackwardOptions how;
    if (options_.scaler != nullptr && ScalerAccess::table(*options_.scaler).is_enabled()) {
      how.scaling = &ScalerAccess::table(*options_.scaler);
      how.scaling->share_among(state_.mesh.data().size());
      if (message) how.seed_scale = how.scaling->scale_of(nullptr, state_.mesh.pipeline().device());
    }
    const bool is_last = action.micro_batch + 1 == std::ssize(micro_batches_);
    prepare_backward(*state_.engine, action.chunk, is_last && !state_.defers_sync);
    const std::vector<Tensor> grads =
        message ? passage.backward(std::move(message->arrays), how) : passage.backward_from_loss(how);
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
  Mailbox mailbox_;
  std::map<std::pair<int, int>, Passage> in_flight_;  ///< By chunk and micro-batch.
};

}  // namespace

Tensor run_whole_model(nn::ModuleBase& model, const Batch& batch, const dist::PassOptions& options) {
  if (options.forward) return options.forward(batch);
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
