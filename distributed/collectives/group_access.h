#pragma once

#include <memory>

#include "core/array/placement.h"
#include "distributed/world.h"

namespace tessera::detail {

struct GroupAccess {
  static const std::shared_ptr<Communicator>& communicator(const dist::ProcessGroup& group) {
    return group.communicator_;
  }
  static dist::ProcessGroup group(std::shared_ptr<Communicator> communicator) {
    dist::ProcessGroup group;
    group.communicator_ = std::move(communicator);
    return group;
  }
};

/// The group as the lower layers see it.
std::shared_ptr<Group> as_core_group(const dist::ProcessGroup& group);

/// One rank of a world that does not exist, on the meta device. Collectives only count bytes, and `all_gather_bytes`
/// repeats this rank's.
dist::World simulated_world(int rank, int size);

}  // namespace tessera::detail
