#include "tools/trainer/state_bytes.h"

#include <set>

#include "autograd/tensor_impl.h"
#include "core/storage.h"
#include "optim/optimizer_state.h"

namespace tessera::detail {

int64_t state_bytes(const nn::ModuleBase& model, const optim::Optimizer& optimizer) {
  std::set<const Storage*> seen;
  size_t bytes = 0;
  const auto count = [&](const Array& array) {
    const Storage* storage = array.storage().get();
    if (storage != nullptr && storage->is_resident() && seen.insert(storage).second) bytes += storage->bytes();
  };
  for (const Tensor& parameter : model.parameters()) {
    const TensorImpl& impl = impl_of(parameter);
    count(impl.value);
    if (!impl.leaf) continue;
    count(impl.leaf->master);
    count(impl.leaf->grad);
  }
  for (const ParameterSlot& slot : OptimizerAccess::state(optimizer).slots) {
    for (const auto& [name, array] : slot.state) count(array);
  }
  return static_cast<int64_t>(bytes);
}

}  // namespace tessera::detail
