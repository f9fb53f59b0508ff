#include "distributed/parallel/balance_pass.h"

#include <cmath>

#include "autograd/engine/backward.h"
#include "autograd/engine/tape.h"
#include "autograd/modes.h"
#include "autograd/ops/elementwise.h"
#include "core/array/array_ops.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"
#include "distributed/context_parallel/context_pass.h"
#include "distributed/pipeline/executor.h"
#include "nn/experts/dispatch.h"
#include "nn/module_state.h"

namespace tessera::detail {
namespace {

/// Runs `pass`, and then puts the model's buffers and the random state back.
void leave_no_trace(const nn::ModuleBase& model, const std::function<void()>& pass) {
  struct Buffer {
    Tensor* slot;
    Tensor handle;
    Array values;
  };
  std::vector<Buffer> buffers;
  for (const NamedSlot& found : slots_of(model)) {
    Tensor& tensor = found.slot->tensor;
    if (found.slot->role != ModuleState::Role::parameter) buffers.push_back({&tensor, tensor, clone(array_of(tensor))});
  }
  const ScopedValue same_draws(context().random, context().random);
  pass();
  for (const Buffer& buffer : buffers) {
    *buffer.slot = buffer.handle;
    copy_into(array_of(buffer.handle), buffer.values);
  }
}

/// The same probabilities, whose gradient gains `*slope` times `factor`.
Tensor with_slope(const Tensor& probabilities, std::shared_ptr<const Tensor> slope, double factor, Tensor mask) {
  // Outside any module, the node works at the scale of the loss whatever scales the layers have.
  const ScopedValue outside(context().module_call, nullptr);
  return record("balance_loss", {probabilities}, array_of(probabilities), {},
                [slope = std::move(slope), factor, mask = std::move(mask)](Backward& pass) {
                  // A loss function may call `grad`, which is not a derivative of the whole loss.
                  if (!is_accumulating_pass() || !slope->defined()) return pass.pass_on_grad();
                  const Array& grad = pass.grad();
                  GradientScaling* scaling = scaling_of_this_pass();
                  const Array scale = scaling != nullptr ? scaling->scale_of(nullptr, grad.device()) : Array();
                  const Tensor scaled = wrap(rescale(array_of(*slope * factor), {}, scale, grad.dtype()));
                  pass.set(pass.grad_tensor() + gradient_from_slope(scaled, mask, grad.shape()));
                });
}

}  // namespace

void connect_routers(ParallelState& state) {
  const dist::ProcessGroup& peers = groups_of(state.mesh).gradient_peers;
  if (peers.size() == 1) return;
  for (const nn::MixtureOfExperts* layer : mixtures_in(*state.model)) {
    const std::shared_ptr<RouterState>& router = RouterState::of(*layer);
    router->gradient_peers = peers.size();
    router->sum_over_peers = [peers](const Tensor& sums) { peers.all_reduce(sums).wait(); };
    state.hooks.emplace_back([router] {
      router->gradient_peers = 1;
      router->sum_over_peers = nullptr;
    });
  }
}

BalancePass::Hooks::~Hooks() {
  for (const HookHandle& hook : handles) hook.remove();
}

BalancePass::BalancePass(const ParallelState& state, const data::Batch& batch, const std::vector<data::Batch>& parts,
                         const dist::PassOptions& options)
    : state_(state),
      coefficient_(options.balance_loss),
      layers_(mixtures_in(*state.model)),
      totals_("forward_backward", layers_) {
  if (!std::isfinite(coefficient_) || coefficient_ < 0) {
    fail<InputError>("forward_backward: balance_loss is {}; it must be 0 or more", coefficient_);
  }
  keep_step_eager();  // Also on a stage that has no experts.
  for (const data::Batch& part : parts) {
    if (!options.token_mask || part.size() == 0) continue;
    // Whether a token is padding may depend on those of other context ranks.
    const data::Batch whole = batch.narrow(part.first_sample - parts[0].first_sample, part.size());
    masks_[part.first_sample] =
        state.mesh.context().size() == 1
            ? options.token_mask(part)
            : own_part(state, options.token_mask(whole.to(part[0].device())).reshape({part.size(), -1}));
  }
  for (const nn::MixtureOfExperts* layer : layers_) {
    RouterState& router = *RouterState::of(*layer);
    hooks_.handles.push_back(router.hooks.add([this, &router](const Tensor& probabilities, const Tensor& chosen) {
      return on_routing(router, probabilities, chosen);
    }));
  }
  if (state.mesh.pipeline().size() > 1) {
    count_ahead(parts, options);
    settle();
  } else if (parts.size() > 1) {
    count_ahead({parts.begin() + 1, parts.end()}, options);
  }
}

void BalancePass::count_ahead(const std::vector<data::Batch>& parts, const dist::PassOptions& options) {
  // The model may skip tokens that it does not need for counting, and the real pass is checked anyway.
  const ScopedValue unchecked(sequence_split().checker, nullptr);
  Hooks counting;
  for (const nn::MixtureOfExperts* layer : layers_) {
    RouterState& router = *RouterState::of(*layer);
    router.is_only_counting = true;
    counting.handles.emplace_back([&router] { router.is_only_counting = false; });
  }
  const auto drop = [](const Tensor& /*output*/, int /*micro_batch*/) { return Tensor(); };
  leave_no_trace(*state_.model, [&] { run_schedule(state_, parts, options, /*trains=*/false, {drop}); });
}

Tensor BalancePass::on_routing(const RouterState& router, const Tensor& probabilities, const Tensor& chosen) {
  if (chosen.numel() == 0) return probabilities;
  // The executor has set the position of the micro-batch that it is running.
  const auto found = masks_.find(context().random.position.value_or(SamplePosition()).first_sample);
  const Tensor mask = found == masks_.end() ? Tensor() : found->second;
  if (!loss_.defined()) totals_.add(probabilities, chosen, mask);
  return tracks(probabilities) ? with_slope(probabilities, slope_, router.gradient_factor(), mask) : probabilities;
}

void BalancePass::settle() {
  if (loss_.defined()) return;
  const RoutingTotals all = totals_.summed([this](const Tensor& sums) {
    for (const dist::ProcessGroup* ranks : {&groups_of(state_.mesh).gradient_peers, &state_.mesh.pipeline()}) {
      if (ranks->size() > 1) ranks->all_reduce(sums).wait();
    }
  });
  loss_ = all.loss() * coefficient_;
  *slope_ = all.slope() * coefficient_;
}

}  // namespace tessera::detail
