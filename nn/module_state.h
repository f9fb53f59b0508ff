#pragma once

#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/dispatch/scope.h"
#include "nn/module_base.h"

namespace tessera::detail {

struct ModuleState {
  enum class Role : uint8_t { parameter, buffer, transient_buffer };

  struct Slot {
    std::string name;
    Role role;
    Tensor tensor;
  };

  std::shared_ptr<Scope> scope = std::make_shared<Scope>();
  std::deque<Slot> slots;  ///< A deque, as modules hold references to the tensors.
  std::vector<std::pair<std::string, std::shared_ptr<nn::ModuleBase>>> children;
  std::unordered_map<std::string, nn::ModuleBase*> child_named;
  std::shared_ptr<void> lifetime = std::make_shared<char>();  ///< Tells graphs, which may outlive the module.
  bool training = true;
  bool recompute = false;

  HookList<nn::ForwardPreHook> forward_pre_hooks;
  HookList<nn::ForwardHook> forward_hooks;
  HookList<nn::AroundHook> around_hooks;
  HookList<nn::BackwardHook> backward_pre_hooks;
  HookList<nn::BackwardHook> backward_hooks;

  /// For a module that stands in for another, as a weight average does: slots of the other, by their names there, that
  /// this one saves and loads with its own. A saved state may lack them.
  std::function<std::vector<Slot*>()> borrowed_slots;
};

struct ModuleAccess {
  static ModuleState& state(const nn::ModuleBase& module) { return *module.state_; }
  static std::string extra_repr(const nn::ModuleBase& module) { return module.extra_repr(); }
  static bool needs_full_precision(const nn::ModuleBase& module) { return module.needs_full_precision(); }
};

/// Tells a step that is being recorded about the module's mode, hooks and buffers.
void declare_module(ModuleState& state);

struct NamedSlot {
  std::string name;
  const nn::ModuleBase* module;
  ModuleState::Slot* slot;
  bool is_borrowed = false;
};

/// Every filled slot under every name that reaches it, parents first.
std::vector<NamedSlot> slots_of(const nn::ModuleBase& root, bool recurse = true);

/// Both are null where the path names nothing of their kind. They take time for the path, not for the model.
const nn::ModuleBase* find_module(const nn::ModuleBase& root, std::string_view path);
const ModuleState::Slot* find_filled_slot(const nn::ModuleBase& root, std::string_view path);

/// The class's own name, without namespaces.
std::string class_name(const nn::ModuleBase& module);

}  // namespace tessera::detail
