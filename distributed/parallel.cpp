#include "distributed/parallel.h"

#include "autograd/ops/creation.h"
#include "autograd/parameter/leaf.h"
#include "core/array/array_ops.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"
#include "distributed/context_parallel/context_pass.h"
#include "distributed/expert_parallel/distribute_experts.h"
#include "distributed/parallel/balance_pass.h"
#include "distributed/parallel/same_run.h"
#include "distributed/parallel/sync_batch_norm.h"
#include "distributed/pipeline/pipeline.h"
#include "distributed/sharding/sharding_engine.h"
#include "nn/module_state.h"

namespace tessera {

using namespace detail;

namespace {

int64_t count_forward_hooks(nn::ModuleBase& model) {
  int64_t count = 0;
  for (const auto& [path, module] : model.named_modules()) {
    const ModuleState& state = ModuleAccess::state(*module);
    count += std::ssize(state.forward_pre_hooks.current()) + std::ssize(state.around_hooks.current()) +
             std::ssize(state.forward_hooks.current());
  }
  return count;
}

}  // namespace

ParallelState::~ParallelState() {
  for (const HookHandle& hook : hooks) hook.remove();
}

bool detail::has_user_forward_hooks(const ParallelState& state) {
  return count_forward_hooks(*state.model) != state.own_forward_hooks;
}

void detail::broadcast_buffers(const ParallelState& state) {
  const dist::ProcessGroup& peers = groups_of(state.mesh).gradient_peers;
  if (peers.size() == 1) return;
  for (const Tensor& buffer : state.model->buffers()) {
    const Array values = contiguous(array_of(buffer));
    peers.broadcast(wrap(values), 0);
    if (!buffer.is_contiguous()) copy_into(array_of(buffer), values);
  }
}

namespace dist {

Parallel::Parallel(std::unique_ptr<ParallelState> state) : state_(std::move(state)) {}
Parallel::~Parallel() = default;
Parallel::Parallel(Parallel&&) noexcept = default;
Parallel& Parallel::operator=(Parallel&&) noexcept = default;

const Mesh& Parallel::mesh() const { return state_->mesh; }
nn::ModuleBase& Parallel::model() const { return *state_->model; }

void Parallel::no_sync(const std::function<void()>& passes) {
  const ScopedValue deferring(state_->defers_sync, true);
  passes();
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it needs the engine to be alive.
Tensor Parallel::full_master(const Tensor& parameter) const {
  TensorImpl& impl = impl_of(parameter, "full_master");
  const Shard* shard = shard_of(impl);
  if (shard == nullptr) return wrap(clone(full_precision_value(impl)));
  for_each_owner({parameter}, &ShardOwner::absorb_edits);
  return wrap(to_device(gather_whole(shard->placement, shard->weight), parameter.device()));
}

Tensor Parallel::full_parameter(const Tensor& parameter) const {
  impl_of(parameter, "full_parameter");
  return full_master(parameter).to(parameter.dtype());
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): it needs the engine to be alive.
Tensor Parallel::full_grad(const Tensor& parameter) const {
  const TensorImpl& impl = impl_of(parameter, "full_grad");
  if (impl.leaf == nullptr) return {};
  for_each_owner({parameter}, &ShardOwner::finish_gradients);
  const Array owned = impl.leaf->sink->owned();
  const Array grad = owned.defined() ? rescale(owned, impl.leaf->sink->scale(), {}, owned.dtype()) : owned;
  const Shard* shard = shard_of(impl);
  if (shard == nullptr) return grad.defined() ? wrap(clone(grad)) : Tensor();

  // Other pipeline stages and expert ranks do not know whether there is a gradient. They own none of its elements.
  const Tensor exists = full({}, grad.defined() ? 1 : 0);
  if (!shard->placement.is_whole) shard->placement.group->all_reduce(array_of(exists), Group::Combine::max);
  if (!exists.item<bool>()) return {};
  const Array& part = grad.defined() ? grad : impl.leaf->sink->owned_memory();
  return wrap(to_device(gather_whole(shard->placement, part), parameter.device()));
}

Parallel parallelize(nn::ModuleBase& model, const Mesh& mesh, const ParallelOptions& options) {
  checked_shard_count(mesh, options);
  unit_modules(model, options.units);
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (shard_of(impl_of(parameter)) != nullptr)
      fail("parallelize: '{}' is already distributed across ranks; call it once for a model", name);
  }

  auto state = std::make_unique<ParallelState>();
  state->model = &model;
  state->mesh = mesh;
  state->options = options;
  check_context_axis(*state);
  const int64_t earlier_hooks = count_forward_hooks(model);
  LayoutMap layouts;
  state->pipeline = cut_into_stages(*state, layouts);
  if (mesh.tensor().size() > 1) apply_tensor_plan(*state, layouts);
  if (mesh.expert().size() > 1) distribute_experts(*state, layouts);
  if (options.sync_batch_norm && groups_of(mesh).samples.size() > 1) synchronize_batch_norms(*state);
  connect_routers(*state);
  state->engine = ShardEngine::create(*state, layouts);
  state->pipeline->buffers() = StageBuffers(model, layouts, mesh.pipeline().size());
  state->replica = make_replica(*state);
  state->own_forward_hooks = count_forward_hooks(model) - earlier_hooks;
  return ParallelAccess::make(std::move(state));
}

}  // namespace dist
}  // namespace tessera
