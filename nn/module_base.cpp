#include "nn/module_base.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "autograd/parameter/leaf.h"
#include "core/array/array_ops.h"
#include "core/array/geometry.h"
#include "core/errors/fail.h"
#include "nn/lora/adapter.h"
#include "nn/module_state.h"

namespace tessera {

using namespace detail;
using Role = ModuleState::Role;

namespace {

bool is_parameter(const Tensor& tensor) {
  return impl_of(tensor).leaf != nullptr && impl_of(tensor).leaf->is_parameter;
}

/// Calls `visit` with each module's path, parents first. It visits a shared module under each of its names. The paths
/// share one buffer, because a mixture of experts has tens of thousands.
template <class Visit>
void walk(const nn::ModuleBase& module, std::string& path, const Visit& visit) {
  visit(std::as_const(path), const_cast<nn::ModuleBase&>(module));
  const size_t length = path.size();
  for (const auto& [name, child] : ModuleAccess::state(module).children) {
    if (length > 0) path += '.';
    walk(*child, path += name, visit);
    path.resize(length);
  }
}

template <class Visit>
void walk(const nn::ModuleBase& root, const Visit& visit) {
  std::string path;
  walk(root, path, visit);
}

nn::NamedModules all_modules(const nn::ModuleBase& root) {
  nn::NamedModules found;
  walk(root, [&](const std::string& path, nn::ModuleBase& module) { found.emplace_back(path, &module); });
  return found;
}

/// Calls `visit` with each filled slot, after its module's path and its module.
template <class Visit>
void walk_slots(const nn::ModuleBase& root, bool recurse, const Visit& visit) {
  const auto visit_own = [&](const std::string& path, const nn::ModuleBase& module) {
    for (ModuleState::Slot& slot : ModuleAccess::state(module).slots) {
      if (!slot.tensor.defined()) continue;
      if (slot.role == Role::parameter && !is_parameter(slot.tensor)) {
        fail(
            "Module: parameter '{}' was assigned a plain tensor; assign another parameter to tie it, or set its values "
            "with copy_ under a NoGradGuard",
            join_path(path, slot.name));
      }
      visit(path, module, slot);
    }
  };
  recurse ? walk(root, visit_own) : visit_own("", root);
}

/// Calls `visit` once for each parameter, or for each buffer, with its module's path and its slot.
template <class Visit>
void walk_tensors(const nn::ModuleBase& root, bool recurse, bool parameters, const Visit& visit) {
  std::unordered_set<const TensorImpl*> seen;
  walk_slots(root, recurse, [&](const std::string& path, const nn::ModuleBase&, const ModuleState::Slot& slot) {
    if ((slot.role == Role::parameter) == parameters && seen.insert(&impl_of(slot.tensor)).second) visit(path, slot);
  });
}

nn::NamedTensors named_tensors(const nn::ModuleBase& root, bool recurse, bool parameters) {
  nn::NamedTensors tensors;
  walk_tensors(root, recurse, parameters, [&](const std::string& path, const ModuleState::Slot& slot) {
    tensors.emplace_back(join_path(path, slot.name), slot.tensor);
  });
  return tensors;
}

std::vector<Tensor> unnamed_tensors(const nn::ModuleBase& root, bool recurse, bool parameters) {
  std::vector<Tensor> tensors;
  walk_tensors(root, recurse, parameters,
               [&](const std::string&, const ModuleState::Slot& slot) { tensors.push_back(slot.tensor); });
  return tensors;
}

void require_new_name(std::string_view op, const ModuleState& state, const std::string& name) {
  if (name.empty() || name.find('.') != std::string::npos)
    fail("{}: the name '{}' must be non-empty, with no dot", op, name);
  if (state.child_named.contains(name) || std::ranges::count(state.slots, name, &ModuleState::Slot::name) > 0) {
    fail("{}: this module already has something named '{}'", op, name);
  }
}

/// Gives a new tensor its name and role; one that has them is tied.
Tensor& add_slot(std::string_view op, ModuleState& state, const std::string& name, Role role, const Tensor& tensor) {
  require_new_name(op, state, name);
  if (tensor.defined() && !is_module_state(impl_of(tensor))) {
    if (role == Role::parameter) tensor.requires_grad_();
    LeafState& leaf = leaf_state(impl_of(tensor));
    leaf.is_parameter = role == Role::parameter;
    leaf.scope = std::make_shared<Scope>(Scope{name, state.scope});
  }
  return state.slots.emplace_back(ModuleState::Slot{name, role, tensor}).tensor;
}

Tensor own_copy(const Tensor& value) {
  Array copy = Array::empty(value.shape(), value.dtype(), value.device());
  copy_into(copy, array_of(value));
  return wrap(std::move(copy));
}

template <class Named>
[[noreturn]] void fail_to_find(std::string_view op, const Named& entries, const std::string& path) {
  std::string known;
  constexpr size_t longest_list = 400;
  for (const auto& [name, value] : entries) {
    if (!name.empty() && known.size() < longest_list) known += (known.empty() ? "" : ", ") + name;
  }
  fail<InputError>("{}: nothing is named '{}'; the names are {}{}", op, path, known,
                   known.size() < longest_list ? "" : ", ...");
}

}  // namespace

const nn::ModuleBase* detail::find_module(const nn::ModuleBase& root, std::string_view path) {
  if (path.empty()) return &root;
  const size_t dot = path.find('.');
  const auto& children = ModuleAccess::state(root).child_named;
  const auto child = children.find(std::string(path.substr(0, dot)));
  if (child == children.end() || dot == path.size() - 1) return nullptr;
  return dot == std::string_view::npos ? child->second : find_module(*child->second, path.substr(dot + 1));
}

const ModuleState::Slot* detail::find_filled_slot(const nn::ModuleBase& root, std::string_view path) {
  const size_t dot = path.rfind('.');
  const nn::ModuleBase* owner = dot == std::string_view::npos ? &root : find_module(root, path.substr(0, dot));
  if (owner == nullptr || dot == 0) return nullptr;
  const auto& slots = ModuleAccess::state(*owner).slots;
  const auto slot = std::ranges::find(slots, path.substr(dot + 1), &ModuleState::Slot::name);
  return slot != slots.end() && slot->tensor.defined() ? &*slot : nullptr;
}

std::vector<NamedSlot> detail::slots_of(const nn::ModuleBase& root, bool recurse) {
  std::vector<NamedSlot> found;
  walk_slots(root, recurse, [&](const std::string& path, const nn::ModuleBase& module, ModuleState::Slot& slot) {
    found.push_back({join_path(path, slot.name), &module, &slot});
  });
  return found;
}

namespace nn {

ModuleBase::ModuleBase() : state_(std::make_unique<ModuleState>()) {}
ModuleBase::~ModuleBase() = default;

NamedTensors ModuleBase::named_parameters(bool recurse) const { return named_tensors(*this, recurse, true); }
NamedTensors ModuleBase::named_buffers(bool recurse) const { return named_tensors(*this, recurse, false); }
std::vector<Tensor> ModuleBase::parameters(bool recurse) const { return unnamed_tensors(*this, recurse, true); }
std::vector<Tensor> ModuleBase::buffers(bool recurse) const { return unnamed_tensors(*this, recurse, false); }

NamedModules ModuleBase::named_children() const {
  NamedModules children;
  std::unordered_set<const ModuleBase*> seen;
  for (const auto& [name, child] : state_->children) {
    if (seen.insert(child.get()).second) children.emplace_back(name, child.get());
  }
  return children;
}

NamedModules ModuleBase::named_modules() const {
  NamedModules modules;
  std::unordered_set<const ModuleBase*> seen;
  walk(*this, [&](const std::string& path, ModuleBase& module) {
    if (seen.insert(&module).second) modules.emplace_back(path, &module);
  });
  return modules;
}

ModuleBase& ModuleBase::get_submodule(const std::string& path) const {
  const ModuleBase* found = find_module(*this, path);
  if (found == nullptr) fail_to_find("get_submodule", all_modules(*this), path);
  return const_cast<ModuleBase&>(*found);
}

Tensor ModuleBase::get_parameter(const std::string& path) const {
  const ModuleState::Slot* slot = find_filled_slot(*this, path);
  if (slot != nullptr && slot->role == Role::parameter && is_parameter(slot->tensor)) return slot->tensor;
  NamedTensors named;
  for (const NamedSlot& found : slots_of(*this)) {
    if (found.slot->role == Role::parameter) named.emplace_back(found.name, found.slot->tensor);
  }
  fail_to_find("get_parameter", named, path);
}

std::string ModuleBase::path() const { return path_of(state_->scope.get()); }

void ModuleBase::train(bool mode) {
  detail::declare_module(*state_);
  state_->training = mode;
  for (const auto& child : state_->children) child.second->train(mode);
}

bool ModuleBase::is_training() const {
  detail::declare_module(*state_);
  return state_->training;
}

void ModuleBase::to(Device device) {
  for (const NamedSlot& found : slots_of(*this)) {
    TensorImpl& impl = impl_of(found.slot->tensor);
    retarget(impl, device, impl.value.dtype(), leaf_state(impl).master.defined());
  }
}

void ModuleBase::to(DType dtype, const CastOptions& options) {
  if (!is_floating_point(dtype)) fail("to: a module cannot be {}; the dtype must be floating", dtype);
  const bool mixed = options.master_weights && is_low_precision(dtype);
  const auto frozen = frozen_base(*this);
  for (const NamedSlot& found : slots_of(*this)) {
    TensorImpl& impl = impl_of(found.slot->tensor);
    if (!is_floating_point(impl.value.dtype())) continue;
    const bool stays_wide =
        mixed && (found.slot->role != Role::parameter || ModuleAccess::needs_full_precision(*found.module));
    retarget(impl, impl.value.device(), stays_wide ? DType::f32 : dtype, mixed && !frozen.contains(&impl));
  }
}

void ModuleBase::requires_grad_(bool requires_grad) {
  for (const Tensor& weights : parameters()) weights.requires_grad_(requires_grad);
}

void ModuleBase::zero_grad() {
  for (const Tensor& weights : parameters()) weights.set_grad({});
}

Tensor& ModuleBase::parameter(const std::string& name, const Tensor& value) {
  if (value.defined() && !is_floating_point(value.dtype())) {
    fail("parameter: '{}' is {}; a parameter must be floating, and a buffer can be anything", name, value.dtype());
  }
  return add_slot("parameter", *state_, name, Role::parameter,
                  !value.defined() || is_parameter(value) ? value : own_copy(value));
}

Tensor& ModuleBase::parameter(const std::string& name, const Shape& shape) {
  check_shape("parameter '" + name + "'", shape, DType::f32);
  const Tensor unfilled = wrap(Array::unallocated(shape, DType::f32, Device::cpu()));
  leaf_state(impl_of(unfilled)).initializer = Scalar(0);
  impl_of(unfilled).unfilled = true;
  return add_slot("parameter", *state_, name, Role::parameter, unfilled);
}

Tensor& ModuleBase::buffer(const std::string& name, const Tensor& value, bool persistent) {
  const bool as_given = !value.defined() || (is_module_state(impl_of(value)) && !is_parameter(value));
  return add_slot("buffer", *state_, name, persistent ? Role::buffer : Role::transient_buffer,
                  as_given ? value : own_copy(value));
}

void ModuleBase::add_child(const std::string& name, std::shared_ptr<ModuleBase> child) {
  require_new_name("add", *state_, name);
  if (child == nullptr) fail("add: the module for '{}' is null", name);
  walk(*child, [&](const std::string&, const ModuleBase& below) {
    if (&below == this) fail("add: '{}' contains the module that it is added to", name);
  });
  if (Scope& scope = *child->state_->scope; scope.parent == nullptr) scope = {name, state_->scope};
  state_->child_named.emplace(name, child.get());
  state_->children.emplace_back(name, std::move(child));
}

}  // namespace nn
}  // namespace tessera
