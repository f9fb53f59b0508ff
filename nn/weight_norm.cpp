// A layer holds a reference to its weight's slot. That slot becomes the direction's, and a hook around `forward` lends
// it to the combined weight.

#include "nn/weight_norm.h"

#include <algorithm>

#include "autograd/modes.h"
#include "autograd/ops/similarity.h"
#include "autograd/parameter/shard.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"
#include "nn/module_state.h"

namespace tessera {
namespace detail {

struct WeightNorm {
  static Tensor& add_magnitude(nn::ModuleBase& module, const std::string& name, const Tensor& value) {
    return module.parameter(name, value);
  }
};

namespace {

ModuleState::Slot& own_parameter(std::string_view op, const nn::ModuleBase& module, const std::string& name) {
  auto& slots = ModuleAccess::state(module).slots;
  const auto slot = std::ranges::find(slots, name, &ModuleState::Slot::name);
  if (slot == slots.end() || slot->role != ModuleState::Role::parameter || !slot->tensor.defined()) {
    fail("{}: this {} has no parameter of its own named '{}'", op, class_name(module), name);
  }
  if (shard_of(impl_of(slot->tensor)) != nullptr) {
    fail("{}: '{}' is distributed across ranks; call this before dist::parallelize", op, name);
  }
  return *slot;
}

void rename_slot(const nn::ModuleBase& module, ModuleState::Slot& slot, const std::string& name) {
  slot.name = name;
  leaf_state(impl_of(slot.tensor)).scope = std::make_shared<Scope>(Scope{name, ModuleAccess::state(module).scope});
}

/// The magnitude's shape tells which dimension it runs along. Where it has one element, all choices agree.
Tensor combined_weight(const Tensor& v, const Tensor& g) {
  for (int64_t dim = 0; dim < g.dim(); ++dim) {
    if (g.size(dim) != 1) return weight_norm(v, g, dim);
  }
  return weight_norm(v, g.reshape({}), std::nullopt);
}

}  // namespace
}  // namespace detail

namespace nn::utils {

using namespace detail;

void weight_norm(ModuleBase& module, const std::string& name, std::optional<int64_t> dim) {
  ModuleState::Slot& slot = own_parameter("weight_norm", module, name);
  if (find_filled_slot(module, name + "_v") != nullptr) fail("weight_norm: the module already has '{}_v'", name);
  Tensor& v = slot.tensor;
  // As in PyTorch, -1 stands for the whole tensor.
  const Tensor norms = slice_norms(v.detach(), dim == -1 ? std::nullopt : dim).to(v.dtype());
  const Tensor& g = WeightNorm::add_magnitude(module, name + "_g", norms);
  g.requires_grad_(v.requires_grad());
  rename_slot(module, slot, name + "_v");
  ModuleAccess::state(module).around_hooks.add(
      [&v, &g](const std::vector<Tensor>& inputs, const TensorFunction& forward) {
        if (!g.defined()) return forward(inputs);
        const ScopedValue<Tensor> lent(v, combined_weight(v, g));
        return forward(inputs);
      });
}

void remove_weight_norm(ModuleBase& module, const std::string& name) {
  ModuleState::Slot& v = own_parameter("remove_weight_norm", module, name + "_v");
  ModuleState::Slot& g = own_parameter("remove_weight_norm", module, name + "_g");
  const NoGradGuard no_grad;
  v.tensor.copy_(combined_weight(v.tensor, g.tensor));
  v.tensor.set_grad({});
  rename_slot(module, v, name);
  // References to later slots must stay valid, so this one is emptied and not erased.
  g.name.clear();
  g.tensor = Tensor();
}

}  // namespace nn::utils
}  // namespace tessera
