#include "tools/trainer/usage.h"

#include <set>
#include <sstream>

#include "autograd/parameter/shard.h"
#include "core/array/storage.h"
#include "core/errors/fail.h"
#include "distributed/collectives/communicator.h"
#include "distributed/collectives/group_access.h"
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
    count(impl.leaf->sink->local_memory());
    count(impl.leaf->sink->owned_memory());
    if (const Shard* shard = shard_of(impl)) {
      for (const Array& array : {shard->weight, shard->rounded_copy}) count(array);
    }
  }
  for (const ParameterSlot& slot : OptimizerAccess::state(optimizer).slots) {
    for (const auto& [name, array] : slot.state) count(array);
  }
  return static_cast<int64_t>(bytes);
}

int64_t sent_bytes(const dist::ProcessGroup& group) {
  const auto& communicator = GroupAccess::communicator(group);
  return communicator == nullptr ? 0 : communicator->tracker().sent_bytes.load();
}

std::vector<train::RankUsage> gather_usage(const train::RankUsage& own, const dist::ProcessGroup& group) {
  std::vector<train::RankUsage> ranks;
  for (const std::string& line :
       group.all_gather_bytes(text("{} {} {}", own.peak_bytes, own.state_bytes, own.sent_bytes))) {
    train::RankUsage& rank = ranks.emplace_back();
    std::istringstream(line) >> rank.peak_bytes >> rank.state_bytes >> rank.sent_bytes;
  }
  return ranks;
}

}  // namespace tessera::detail
