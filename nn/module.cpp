#include "nn/module.h"

#include <tuple>
#include <utility>

#include "autograd/engine/node.h"
#include "autograd/recompute.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"
#include "core/graph/recording.h"
#include "nn/module_state.h"

namespace tessera {
namespace detail {
namespace {

std::function<void()> bind_hooks(const HookList<nn::BackwardHook>& hooks, nn::ModuleBase& module) {
  if (hooks.empty()) return nullptr;
  // The graph may outlive the module, whose hooks then go with it.
  const auto current = hooks.current();
  return [weak = std::vector<std::weak_ptr<nn::BackwardHook>>(current.begin(), current.end()), &module] {
    for (const auto& registered : weak) {
      if (const auto hook = registered.lock()) (*hook)(module);
    }
  };
}

/// What a module may change in itself without editing a tensor: its mode, and which tensors its buffers are.
class ModuleSettings {
 public:
  explicit ModuleSettings(ModuleState& state) : state_(&state), training_(state.training) {
    for (ModuleState::Slot& slot : state.slots) {
      if (slot.role != ModuleState::Role::parameter) buffers_.emplace_back(&slot.tensor, slot.tensor);
    }
  }

  void swap_with_module() {
    std::swap(state_->training, training_);
    for (auto& [slot, tensor] : buffers_) std::swap(*slot, tensor);
  }

 private:
  ModuleState* state_;
  bool training_;
  std::vector<std::pair<Tensor*, Tensor>> buffers_;
};

/// Lets a recomputation that is following this call see the module as it is now.
void note_use(const nn::ModuleBase& module) {
  SaveInterceptor* interceptor = context().save_interceptor;
  if (interceptor == nullptr) return;
  ModuleState& state = ModuleAccess::state(module);
  interceptor->on_state_use(state.lifetime, [&state]() -> Rewind {
    return [earlier = ModuleSettings(state)] {
      const auto displaced = std::make_shared<ModuleSettings>(earlier);
      displaced->swap_with_module();
      return std::shared_ptr<void>(nullptr, [displaced](void*) { displaced->swap_with_module(); });
    };
  });
}

/// `forward`, made safe to run again from a graph that may outlive the module.
TensorFunction repeatable(const nn::ModuleBase& module, TensorFunction forward) {
  return [&module, forward = std::move(forward), alive = std::weak_ptr(ModuleAccess::state(module).lifetime),
          path = module.path()](const std::vector<Tensor>& inputs) {
    if (alive.expired()) fail("backward: module '{}' must be run again, but it has been destroyed", path);
    for (const auto& entry : module.named_modules()) note_use(*entry.second);
    return forward(inputs);
  };
}

}  // namespace

void declare_module(ModuleState& state) {
  if (!graphs::is_recording()) return;
  graphs::track(state.lifetime, [&state](graphs::HostState& host) {
    host.updates(state.training);
    host.reads([&state] {
      return std::tuple(state.recompute, state.children.size(), state.slots.size(), state.forward_pre_hooks.revision(),
                        state.forward_hooks.revision(), state.around_hooks.revision(),
                        state.backward_pre_hooks.revision(), state.backward_hooks.revision());
    });
    // Assigning to a slot puts another tensor there, while the old one may live on.
    for (const ModuleState::Slot& slot : state.slots) {
      const Tensor& tensor = slot.tensor;
      host.reads([&tensor] { return tensor.defined(); });
      host.uses([&tensor] { return tensor.defined() ? &TensorAccess::pointer(tensor)->value : nullptr; });
    }
  });
}

void throw_hook_tensor_count(size_t given, size_t places) {
  fail("Module: a hook gave {} tensors where the module's signature has {}", given, places);
}

ModuleCallGuard::ModuleCallGuard(nn::ModuleBase& module) : module_(module), outer_(context().module_call) {
  note_use(module);
  declare_module(ModuleAccess::state(module));
  const ModuleState& state = ModuleAccess::state(module);
  context().module_call = std::make_shared<ModuleCall>(ModuleCall{
      state.scope, outer_, bind_hooks(state.backward_pre_hooks, module), bind_hooks(state.backward_hooks, module)});
}

ModuleCallGuard::~ModuleCallGuard() { context().module_call = std::move(outer_); }

bool ModuleCallGuard::has_forward_hooks() const {
  const ModuleState& state = ModuleAccess::state(module_);
  return state.recompute || !state.forward_pre_hooks.empty() || !state.forward_hooks.empty() ||
         !state.around_hooks.empty();
}

std::vector<Tensor> ModuleCallGuard::run_with_hooks(std::vector<Tensor> inputs, TensorFunction forward) const {
  const ModuleState& state = ModuleAccess::state(module_);
  for (const auto& hook : state.forward_pre_hooks.current()) (*hook)(module_, inputs);
  for (const auto& hook : state.around_hooks.current()) {
    forward = [hook, inner = std::move(forward)](const std::vector<Tensor>& tensors) {
      return (*hook)(tensors, inner);
    };
  }
  std::vector<Tensor> outputs = state.recompute && context().grad_enabled
                                    ? recompute(repeatable(module_, std::move(forward)), inputs)
                                    : forward(inputs);
  for (const auto& hook : state.forward_hooks.current()) (*hook)(module_, inputs, outputs);
  return outputs;
}

}  // namespace detail

namespace nn {

template class ModuleOf<Tensor(const Tensor&)>;

HookHandle ModuleBase::register_forward_pre_hook(ForwardPreHook hook) {
  return state_->forward_pre_hooks.add(std::move(hook));
}
HookHandle ModuleBase::register_forward_hook(ForwardHook hook) { return state_->forward_hooks.add(std::move(hook)); }
HookHandle ModuleBase::register_backward_pre_hook(BackwardHook hook) {
  return state_->backward_pre_hooks.add(std::move(hook));
}
HookHandle ModuleBase::register_backward_hook(BackwardHook hook) { return state_->backward_hooks.add(std::move(hook)); }

HookHandle ModuleBase::register_around_hook(AroundHook hook) {
  if (!state_->around_hooks.empty())
    detail::fail("register_around_hook: module '{}' already has one; remove it first", path());
  return state_->around_hooks.add(std::move(hook));
}

void ModuleBase::set_recompute(bool enabled) { state_->recompute = enabled; }

}  // namespace nn
}  // namespace tessera
