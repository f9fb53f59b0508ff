#include "nn/module.h"

#include <list>
#include <utility>

#include "autograd/node.h"
#include "autograd/recompute.h"
#include "core/context.h"
#include "core/fail.h"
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

/// `forward`, made to see the module as it is now even when run again: in this mode, and with these buffer handles.
TensorFunction repeatable(nn::ModuleBase& module, TensorFunction forward) {
  std::vector<std::pair<Tensor*, Tensor>> buffers;
  for (const NamedSlot& found : slots_of(module)) {
    if (found.slot->role != ModuleState::Role::parameter) buffers.emplace_back(&found.slot->tensor, found.slot->tensor);
  }
  std::vector<std::pair<bool*, bool>> modes;
  for (const auto& [name, below] : module.named_modules()) {
    modes.emplace_back(&ModuleAccess::state(*below).training, below->is_training());
  }
  return [buffers, modes, forward = std::move(forward), alive = std::weak_ptr(ModuleAccess::state(module).lifetime),
          path = module.path(), first = true](const std::vector<Tensor>& inputs) mutable {
    if (std::exchange(first, false)) return forward(inputs);
    if (alive.expired()) fail("backward: module '{}' must be run again, but it has been destroyed", path);
    std::list<ScopedValue<Tensor>> earlier_buffers;
    std::list<ScopedValue<bool>> earlier_modes;
    for (const auto& [slot, tensor] : buffers) earlier_buffers.emplace_front(*slot, tensor);
    for (const auto& [flag, training] : modes) earlier_modes.emplace_front(*flag, training);
    return forward(inputs);
  };
}

}  // namespace

void throw_hook_tensor_count(size_t given, size_t places) {
  fail("Module: a hook gave {} tensors where the module's signature has {}", given, places);
}

ModuleCallGuard::ModuleCallGuard(nn::ModuleBase& module) : module_(module), outer_(context().module_call) {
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
