#include "distributed/comm/process_job.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>

#include "core/fail.h"
#include "core/settings.h"
#include "distributed/comm/rank_context.h"
#include "distributed/group_access.h"

namespace tessera::detail {
namespace {

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return name.data();
}

/// Rank 0 hears where everyone runs, and tells each its place.
HostPlace find_place(Monitor& monitor, const Link& link) {
  monitor.send_letter(0, text("host {}", link.rank()), host_name());
  monitor.send_letter(0, text("gpus {}", link.rank()), current_environment("CUDA_VISIBLE_DEVICES").value_or(""));
  if (link.rank() == 0) {
    std::vector<Seat> seats(link.size());
    for (int rank = 0; rank < link.size(); ++rank) {
      seats[rank] = {monitor.await_letter(text("host {}", rank)), monitor.await_letter(text("gpus {}", rank))};
    }
    for (int rank = 0; rank < link.size(); ++rank) {
      const HostPlace place = place_among(seats, rank);
      monitor.send_letter(rank, "place", {reinterpret_cast<const char*>(&place), sizeof(place)});
    }
  }
  HostPlace place;
  std::memcpy(&place, monitor.await_letter("place").data(), sizeof(place));
  return place;
}

}  // namespace

void ProcessJob::run(const std::function<void(dist::World&)>& function, const dist::RunOptions& options) const {
  const auto watch = std::make_shared<Watch>(std::make_shared<Alarm>());
  watch->checks_calls = options.check_collectives;
  // It outlasts the communicator: freeing GPU memory waits for collectives, which after a failure never end.
  Context own(state_for_rank(Device::cpu(), get_num_threads()));
  const ContextGuard guard(own);
  Monitor monitor(link, watch, options.timeout_seconds, describe_end);
  std::shared_ptr<Communicator> communicator;
  try {
    HostPlace place = find_place(monitor, *link);
    place.local_rank = local_rank.value_or(place.local_rank);
    place.local_size = std::max(place.local_size, place.local_rank + 1);
    // Slurm can give each task a GPU of its own that they all call number 0.
    if (current_environment("SLURM_GPUS_PER_TASK")) place.gpu_users = 1;
    const Device device = device_for_rank(plan.device, place.local_rank, place.gpu_users, gpus, options.share_gpus);
    const int cores = static_cast<int>(std::thread::hardware_concurrency()) / place.local_size;
    own.default_device = device;
    own.threads = std::clamp(cores, 1, own.threads);

    communicator = open_world(monitor, Membership::of_world(link->rank(), link->size(), device, watch), place);
    dist::World world(GroupAccess::group(communicator), plan.backend, place.local_rank, place.local_size);
    function(world);
    if (device.is_cuda()) synchronize(device);
    watch->note_return();
  } catch (...) {
    watch->alarm().ring(Failure::of_current_exception(link->rank()));
  }
  const std::optional<Failure> failure = monitor.await_verdict();
  watch->note_return();
  if (communicator != nullptr) communicator->close();
  if (!failure) return;
  if (failure->kind == Failure::Kind::input && link->rank() != 0) throw EchoedInputError(failure->message);
  failure->raise();
}

}  // namespace tessera::detail
