// Parallel::forward_backward and Parallel::evaluate: how a batch is split, and how its parts are weighted.

#include <algorithm>
#include <limits>
#include <utility>

#include "autograd/engine/tape.h"
#include "autograd/modes.h"
#include "autograd/ops/creation.h"
#include "autograd/ops/elementwise.h"
#include "autograd/ops/join.h"
#include "core/array/array_ops.h"
#include "core/errors/fail.h"
#include "distributed/context_parallel/context_pass.h"
#include "distributed/parallel/balance_pass.h"
#include "distributed/parallel/label_weighting.h"
#include "distributed/parallel/same_run.h"
#include "distributed/pipeline/executor.h"
#include "distributed/pipeline/pipeline.h"

namespace tessera::dist {

using namespace detail;
using data::Batch;

namespace {

int64_t divide_up(int64_t count, int64_t parts) { return (count + parts - 1) / parts; }

bool is_loss_stage(const ParallelState& state) { return state.mesh.pipeline().rank() == state.pipeline->loss_stage(); }

/// As many on every data rank, so some may be empty. A context rank's hold only its own tokens.
std::vector<Batch> micro_batches_of(std::string_view op, const ParallelState& state, const Batch& given,
                                    const PassOptions& options) {
  const ProcessGroup& data = groups_of(state.mesh).samples;
  const bool reads_batch = options.side_inputs || state.mesh.pipeline().rank() == 0 || is_loss_stage(state);
  Batch batch = own_tokens(op, state, given);
  if (reads_batch) batch = batch.to(state.pipeline->loss_options().device);
  const int64_t held = batch.size();
  if (batch.global_size == 0) {
    // Made by hand rather than by a loader: every data rank holds as many samples.
    batch.global_size = held * data.size();
    batch.first_sample = held * data.rank();
  }
  if (batch.global_size < 1) fail("{}: the global batch has {} samples; it needs one", op, batch.global_size);
  const int64_t largest_share = divide_up(batch.global_size, data.size());
  if (held > largest_share) {
    fail(
        "{}: this rank has {} samples, but a global batch of {} gives each of {} data ranks at most {}; shard the "
        "loader",
        op, held, batch.global_size, data.size(), largest_share);
  }
  const int64_t size = options.micro_batch_size.value_or(divide_up(largest_share, state.mesh.pipeline().size()));
  if (size < 1) fail<InputError>("{}: the micro-batch size is {}; it must be at least 1", op, size);
  if (size >= largest_share) return {batch};

  std::vector<Batch> parts = batch.split(size);
  if (const int64_t count = divide_up(largest_share, size); std::ssize(parts) < count) {
    parts.resize(count, batch.narrow(held, 0));
  }
  return parts;
}

Tensor as_scalar(const Tensor& value, std::string_view name) {
  if (!value.defined()) fail("Parallel: {} returned an undefined tensor; it must return a scalar", name);
  if (value.numel() != 1) {
    fail("Parallel: {} returned shape {}; it must return one number for the batch", name, value.shape());
  }
  return value.dim() == 0 ? value : value.reshape({});
}

/// Each micro-batch's part of the global batch's `loss_terms`, times the number of gradient peers. A batch with none
/// gives zeros.
std::vector<Tensor> term_weights(const ParallelState& state, const std::vector<Batch>& parts,
                                 const PassOptions& options) {
  if (!options.loss_terms || !is_loss_stage(state)) return {};
  const NoGradGuard no_grad;
  const Device device = state.pipeline->loss_options().device;
  std::vector<Tensor> terms;
  terms.reserve(parts.size());
  for (const Batch& part : parts) {
    terms.push_back(part.size() == 0 ? zeros({}, {.dtype = DType::f64, .device = device})
                                     : as_scalar(options.loss_terms(part), "loss_terms").to(device, DType::f64));
  }
  const Tensor counts = stack(terms);
  const Tensor total = counts.sum();
  const ProcessGroup& peers = groups_of(state.mesh).gradient_peers;
  if (peers.size() > 1) peers.all_reduce(total).wait();
  return (counts * peers.size() / maximum(total, std::numeric_limits<double>::min())).unbind();
}

double sample_weight(const Batch& part, double factor) {
  return static_cast<double>(part.size()) * factor / static_cast<double>(part.global_size);
}

/// A mean of no terms is NaN, which its weight of 0 must hide.
Tensor weighted(const Tensor& mean, const Tensor& weight) {
  return where(weight > 0, mean * weight.to(mean.dtype()), 0);
}

/// The same in backward, where a loss that divides by its count would send the model 0 / 0.
void silence_if_weightless(const Tensor& output, const Tensor& weight) {
  if (!tracks(output) || output.is_leaf()) return;
  output.register_hook([weight](const Tensor& grad) { return where(weight > 0, grad, 0); });
}

/// Zero, in place of the loss of an empty micro-batch. Backward walks the loss's graph, so that every rank runs the
/// same hooks, but computes nothing there; the model gets an empty gradient.
Tensor loss_of_nothing(const Tensor& loss, const Tensor& output) {
  const Array zero = full_array({}, 0, loss.dtype(), loss.device());
  if (!tracks(output)) return record("empty_batch", {loss}, zero, {}, [](Backward&) {});
  enum class Input : uint8_t { loss, output };
  return record("empty_batch", {loss, output}, zero, {},
                [shape = output.shape(), dtype = output.dtype(), device = output.device()](Backward& pass) {
                  pass.set(Input::output, full_array(shape, 0, dtype, device));
                });
}

/// Observes users' functions on one micro-batch at a time. It begins with `PassOptions::forward`, where that is set,
/// since the model may compute the loss itself.
class ObservedPasses {
 public:
  ObservedPasses(const PassOptions& given, bool is_enabled) : options_(given), is_enabled_(is_enabled) {
    if (!given.forward) return;
    options_.forward = [this, &given](const Batch& part) {
      begin(part);
      return given.forward(part);
    };
  }

  const PassOptions& options() const { return options_; }

  void begin(const Batch& part) {
    if (is_enabled_ && !observer_ && part.size() > 0) observer_.emplace(part.tensors);
  }
  std::vector<LabelTerm> terms_of(const Tensor& result) const {
    return observer_ ? observer_->terms_of(result) : std::vector<LabelTerm>();
  }
  void end() { observer_.reset(); }

 private:
  PassOptions options_;
  bool is_enabled_;
  std::optional<LabelMeanObserver> observer_;
};

/// Combines the loss stage's values over the gradient peers, and tells the other stages.
void share_results(const ParallelState& state, const Tensor& values, ReduceOp op) {
  const Mesh& mesh = state.mesh;
  const ProcessGroup& peers = groups_of(mesh).gradient_peers;
  if (peers.size() > 1 && is_loss_stage(state)) peers.all_reduce(values, op).wait();
  if (mesh.pipeline().size() > 1) mesh.pipeline().broadcast(values, state.pipeline->loss_stage()).wait();
}

}  // namespace

Tensor Parallel::forward_backward(const Batch& batch, const LossFunction& loss, const PassOptions& options) {
  ParallelState& state = *state_;
  if (!loss) fail("forward_backward: the loss function is empty");
  if (!is_grad_enabled()) fail("forward_backward: a NoGradGuard is active; without gradients, call evaluate");
  if (!std::exchange(state.has_checked_training, true)) {
    require_same_run("forward_backward", state, &batch, /*needs_global_size=*/!options.loss_terms);
  }
  const std::vector<Batch> parts = micro_batches_of("forward_backward", state, batch, options);
  const ContextPass split(state, parts[0], &state.has_checked_training_tokens);
  // The engine averages over the gradient peers. That suits context ranks, which have equally many tokens of a sample,
  // but over the data ranks these weights want a sum.
  const ProcessGroup& peers = groups_of(state.mesh).gradient_peers;
  const double data_ranks = groups_of(state.mesh).samples.size();
  const std::vector<Tensor> weights = term_weights(state, parts, options);
  const TensorOptions& result = state.pipeline->loss_options();
  std::optional<LabelWeighting> labels;
  if (!options.loss_terms && (parts.size() > 1 || peers.size() > 1))
    labels.emplace(peers, data_ranks, parts, result.device);

  std::optional<BalancePass> balance;
  if (options.balance_loss != 0) balance.emplace(state, batch, parts, options);

  ObservedPasses observed(options, labels.has_value());
  std::vector<LabelTerm> terms;
  const auto apply = [&](const Tensor& output, int index) {
    const Batch& part = parts[index];
    observed.begin(part);
    Tensor mean = as_scalar(loss(output, part), "the loss function");
    terms = observed.terms_of(mean);
    observed.end();
    mean = mean.to(compute_type(mean.dtype()));
    if (part.size() == 0) return loss_of_nothing(mean, output);
    if (!weights.empty()) {
      silence_if_weightless(output, weights[index]);
      return weighted(mean, weights[index]);
    }
    const double weight = sample_weight(part, data_ranks);
    return weight == 1 ? mean : mean * weight;
  };
  Tensor total;
  const auto weigh = [&](const Tensor& by_samples, int index) {
    if (balance) balance->settle();
    Tensor share = labels ? labels->corrected(by_samples, std::exchange(terms, {}), index) : by_samples;
    if (parts[index].size() > 0) total = total.defined() ? total + share.detach() : share.detach();
    return share;
  };
  run_schedule(state, parts, observed.options(), true, {apply, weigh});
  if (!state.defers_sync) finish_gradients(*state.engine);

  total = total.defined() ? total.to(result.device, result.dtype.value()) : zeros({}, result);
  if (labels) total = labels->checked(total);
  share_results(state, total, ReduceOp::avg);
  return balance ? total + balance->loss().to(total.device(), total.dtype()) : total;
}

std::vector<Tensor> Parallel::evaluate(const Batch& batch, const std::vector<LossFunction>& functions,
                                       const PassOptions& options) {
  const MeanTotals totals = evaluation_totals(*state_, batch, functions, options);
  return where(totals.weights() > 0, totals.means(), 0).unbind();
}

}  // namespace tessera::dist

namespace tessera::detail {

MeanTotals evaluation_totals(ParallelState& state, const data::Batch& batch,
                             const std::vector<dist::LossFunction>& functions, const dist::PassOptions& options) {
  if (functions.empty() || std::any_of(functions.begin(), functions.end(), std::logical_not())) {
    fail("evaluate: it needs at least one function to average, and none may be empty");
  }
  if (!std::exchange(state.has_checked_evaluation, true)) require_same_run("evaluate", state, &batch);
  const std::vector<data::Batch> parts = dist::micro_batches_of("evaluate", state, batch, options);
  if (state.pipeline->take_buffers_changed()) broadcast_buffers(state);
  const ContextPass split(state, parts[0], &state.has_checked_evaluation_tokens);

  const Device device = state.pipeline->loss_options().device;
  MeanTotals totals(std::ssize(functions), device);
  dist::ObservedPasses observed(options, true);
  const auto add = [&](const Tensor& output, int index) {
    const data::Batch& part = parts[index];
    observed.begin(part);
    for (int64_t slot = 0; slot < std::ssize(functions); ++slot) {
      const Tensor mean = dist::as_scalar(functions[slot](output, part), "a function to evaluate");
      if (part.size() == 0) continue;
      if (slot == 0 && options.loss_terms) {
        totals.add(slot, mean, dist::as_scalar(options.loss_terms(part), "loss_terms"));
      } else {
        totals.add(slot, mean, part.size(), observed.terms_of(mean));
      }
    }
    observed.end();
    return Tensor();
  };
  run_schedule(state, parts, observed.options(), false, {add});
  dist::share_results(state, totals.sums, dist::ReduceOp::sum);
  return totals;
}

}  // namespace tessera::detail
