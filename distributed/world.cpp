#include "distributed/world.h"

#include "distributed/comm/communicator.h"
#include "distributed/comm/launcher.h"
#include "distributed/comm/thread_job.h"
#include "distributed/group_access.h"

namespace tessera::dist {

World::World(ProcessGroup group, Backend backend, int local_rank, int local_size)
    : ProcessGroup(std::move(group)), backend_(backend), local_rank_(local_rank), local_size_(local_size) {}

int64_t World::sent_bytes() const {
  const auto& communicator = detail::GroupAccess::communicator(*this);
  return communicator == nullptr ? 0 : communicator->watch().sent_bytes.load();
}

void run(int ranks, const std::function<void(World&)>& function, const RunOptions& options) {
  const int gpus = options.device == DeviceType::cpu ? 0 : device_count(DeviceType::cuda);
  const detail::JobPlan plan = detail::plan_job(ranks, options, std::nullopt, gpus);
  std::vector<Device> devices(plan.size);
  for (int rank = 0; rank < plan.size; ++rank) {
    devices[rank] = detail::device_for_rank(plan.device, rank, plan.size, gpus, options.share_gpus);
  }
  detail::run_on_threads(devices, function, options);
}

}  // namespace tessera::dist
