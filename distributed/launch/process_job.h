#pragma once

#include <functional>

#include "distributed/collectives/communicator.h"
#include "distributed/health/monitor.h"
#include "distributed/launch/launcher.h"
#include "distributed/launch/placement.h"

namespace tessera::detail {

/// This process's rank in a job of several processes.
struct ProcessJob {
  std::shared_ptr<Link> link;
  Monitor::DescribeEnd describe_end{};
  JobPlan plan{};
  int gpus = 0;
  std::optional<int> local_rank{};  ///< The launcher's.
  std::function<std::shared_ptr<Communicator>(Monitor&, Membership, const HostPlace&)> open_world;

  /// Returns or throws alike in all the processes, once the job is over.
  void run(const std::function<void(dist::World&)>& function, const dist::RunOptions& options) const;
};

}  // namespace tessera::detail
