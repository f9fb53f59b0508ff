#include "distributed/launch/process_job.h"

#include <algorithm>
#include <cstring>

#include "core/errors/fail.h"
#include "core/settings.h"
#include "distributed/collectives/group_access.h"
#include "distributed/launch/rank_context.h"

namespace tessera::detail {
namespace {

/// Rank 0 collects every rank's resources, and sends each rank its place.
HostPlace find_place(Monitor& monitor, const Link& link, const RankResources& resources, DeviceType device,
                     bool share_gpus) {
  monitor.send_value(0, text("resources {}", link.rank()), encode(resources));
  if (link.rank() == 0) {
    std::vector<RankResources> all_resources(link.size());
    for (int rank = 0; rank < link.size(); ++rank)
      all_resources[rank] = decode_resources(monitor.await_value(text("resources {}", rank)));
    const std::vector<HostPlace> places = place_ranks(all_resources, device, share_gpus);
    for (int rank = 0; rank < link.size(); ++rank) {
      monitor.send_value(rank, "place", {reinterpret_cast<const char*>(&places[rank]), sizeof(HostPlace)});
    }
  }
  HostPlace place;
  std::memcpy(&place, monitor.await_value("place").data(), sizeof(place));
  return place;
}

}  // namespace

void ProcessJob::run(const std::function<void(dist::World&)>& function, const dist::RunOptions& options) const {
  const auto tracker = std::make_shared<CallTracker>(std::make_shared<Alarm>());
  tracker->checks_calls = options.check_collectives;
  // It outlasts the communicator: freeing GPU memory waits for collectives, which after a failure never end.
  Context own(state_for_rank(Device::cpu(), get_num_threads()));
  const ContextGuard guard(own);
  Monitor monitor(link, tracker, options.timeout_seconds, describe_end);
  std::shared_ptr<Communicator> communicator;
  try {
    const HostPlace place =
        find_place(monitor, *link, own_resources(gpus, local_rank), plan.device, options.share_gpus);
    const Device device = plan.device == DeviceType::cuda ? Device::cuda(place.gpu) : Device::cpu();
    own.default_device = device;
    own.threads = std::min(place.cores, own.threads);

    communicator = open_world(monitor, Membership::of_world(link->rank(), link->size(), device, tracker), place);
    dist::World world(GroupAccess::group(communicator), plan.backend, place.local_rank, place.local_size);
    function(world);
    if (device.is_cuda()) synchronize(device);
    tracker->note_return();
  } catch (...) {
    tracker->alarm().ring(Failure::of_current_exception(link->rank()));
  }
  const std::optional<Failure> failure = monitor.await_verdict();
  tracker->note_return();
  if (communicator != nullptr) communicator->close();
  if (!failure) return;
  if (failure->kind == Failure::Kind::input && link->rank() != 0) throw EchoedInputError(failure->message);
  failure->raise();
}

}  // namespace tessera::detail
