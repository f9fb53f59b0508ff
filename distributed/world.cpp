#include "distributed/world.h"

#include <cstdlib>

#include "core/dispatch/heartbeat.h"
#include "core/errors/fail.h"
#include "distributed/collectives/group_access.h"
#include "distributed/collectives/libraries.h"
#include "distributed/health/socket_link.h"
#include "distributed/launch/job_record.h"
#include "distributed/launch/process_job.h"
#include "distributed/launch/relaunch.h"
#include "distributed/launch/supervisor.h"
#include "distributed/launch/thread_job.h"

namespace tessera::dist {
namespace {

using detail::HostPlace;
using detail::Launcher;
using detail::Membership;
using detail::Monitor;

/// NCCL takes these settings from the environment only. The user's own are kept.
void configure_nccl(const Membership& members, const HostPlace& place) {
  if (place.local_size == std::ssize(members.ranks)) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  if (!place.host_shares_gpus) return;
  // NCCL refuses two ranks on one GPU of one host, so each process poses as a host.
  setenv("NCCL_HOSTID", detail::text("tessera-rank-{}", members.rank).c_str(), 0);
  setenv("NCCL_IB_DISABLE", "1", 0);
}

void run_in_processes(const detail::JobPlan& plan, const std::optional<Launcher>& launcher, int gpus,
                      const std::function<void(World&)>& function, const RunOptions& options) {
  detail::ProcessJob job{.plan = plan, .gpus = gpus};
  job.open_world = [&](Monitor& monitor, Membership members, const HostPlace& place) {
    if (plan.backend == Backend::mpi) return detail::mpi_library().open_world(job.link, std::move(members));
    configure_nccl(members, place);
    return detail::nccl_library().open_world(monitor, std::move(members));
  };
  if (launcher) {
    const bool has_address = launcher->kind != Launcher::Kind::mpirun && !launcher->address.empty();
    job.link = plan.backend == Backend::nccl && has_address
                   ? detail::link_by_rendezvous(*launcher, options.timeout_seconds)
                   : detail::mpi_library().join(*launcher, options.timeout_seconds);
    job.local_rank = launcher->local_rank;
    job.run(function, options);
    return;
  }
  // What is bound to fail does so before any process starts.
  detail::device_for_rank(plan.device, 0, plan.size, gpus, options.share_gpus);
  detail::nccl_library();
  detail::run_in_copies(plan.size, [&](const auto& link, const Monitor::DescribeEnd& describe_end) {
    detail::ProcessJob local = job;
    local.link = link;
    local.describe_end = describe_end;
    local.run(function, options);
  });
}

void run_once(int ranks, const std::optional<Launcher>& launcher, const std::function<void(World&)>& function,
              const RunOptions& options) {
  const int gpus = options.device == DeviceType::cpu ? 0 : device_count(DeviceType::cuda);
  const detail::JobPlan plan = detail::plan_job(ranks, options, launcher, gpus);
  detail::note_ranks_begin();
  if (plan.size > 1 && plan.backend != Backend::threads) {
    run_in_processes(plan, launcher, gpus, function, options);
    return;
  }
  std::vector<Device> devices(plan.size);
  for (int rank = 0; rank < plan.size; ++rank) {
    devices[rank] = detail::device_for_rank(plan.device, rank, plan.size, gpus, options.share_gpus);
  }
  detail::run_on_threads(devices, function, options);
}

}  // namespace

World::World(ProcessGroup group, Backend backend, int local_rank, int local_size)
    : ProcessGroup(std::move(group)), backend_(backend), local_rank_(local_rank), local_size_(local_size) {}

int64_t World::sent_bytes() const {
  const auto& communicator = detail::GroupAccess::communicator(*this);
  return communicator == nullptr ? 0 : communicator->tracker().sent_bytes.load();
}

void run(int ranks, const std::function<void(World&)>& function, const RunOptions& options) {
  detail::check_run_options(options);
  const auto launcher =
      options.backend == Backend::threads ? std::nullopt : detail::detect_launcher(detail::current_environment);
  // One rank's process cannot restart the others.
  const int max_restarts = launcher ? 0 : options.max_restarts;
  detail::run_with_restarts({.max_restarts = max_restarts, .timeout_seconds = options.timeout_seconds},
                            [&] { run_once(ranks, launcher, function, options); });
}

int restart_count() {
  const detail::JobRecord* record = detail::own_job_record();
  return record == nullptr ? 0 : record->policy.restarts();
}

void report_progress(int64_t step) {
  if (detail::JobRecord* record = detail::own_job_record()) record->attempt.step = step;
  detail::heartbeat();
}

}  // namespace tessera::dist
