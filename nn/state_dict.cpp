#include "autograd/parameter/leaf.h"
#include "autograd/parameter/shard.h"
#include "core/array/array_ops.h"
#include "core/errors/fail.h"
#include "nn/state_match.h"

namespace tessera::nn {

using namespace detail;

StateDict ModuleBase::state_dict(const StateDictOptions& options) const {
  if (options.dtype && !is_floating_point(*options.dtype))
    fail("state_dict: the dtype is {}; it must be floating", *options.dtype);
  for_each_owner(parameters(), &ShardOwner::absorb_edits);
  StateDict state;
  for (const NamedSlot& found : saved_slots(*this)) {
    TensorImpl& impl = impl_of(found.slot->tensor);
    const Shard* shard = shard_of(impl);
    const Array value = shard != nullptr ? gather_to_host(shard->placement, shard->weight) : full_precision_value(impl);
    state[found.name] = wrap(options.dtype && is_floating_point(value.dtype()) ? cast(value, *options.dtype) : value);
  }
  return state;
}

LoadResult ModuleBase::load_state_dict(const StateDict& state, bool strict) {
  std::set<std::string> names;
  for (const auto& entry : state) names.insert(entry.first);
  const auto describe = [&](const std::string& name) {
    const Array& source = array_of(state.at(name), "load_state_dict: '" + name + "'");
    return OfferedTensor{source.shape(), source.device().is_meta(), is_floating_point(source.dtype())};
  };
  const auto are_same = [&](const std::string& first, const std::string& second, const Tensor& /*target*/) {
    return have_same_values(array_of(state.at(first)), array_of(state.at(second)));
  };
  const StateMatch match = match_weights("load_state_dict", *this, names, strict, describe, are_same);
  for_each_owner(parameters(), &ShardOwner::absorb_edits);
  for (const auto& [name, tensor] : match.targets) {
    TensorImpl& impl = impl_of(tensor);
    const Array& source = array_of(state.at(name));
    load_value(impl, source.shape() == global_shape(impl) ? source : source.select(0, 0));
  }
  for_each_owner(parameters(), &ShardOwner::reload_weights);
  return match.result;
}

}  // namespace tessera::nn
