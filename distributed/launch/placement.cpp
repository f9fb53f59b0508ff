#include "distributed/launch/placement.h"

#include <omp.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>
#include <thread>

#include "core/dispatch/backend.h"
#include "core/errors/fail.h"

namespace tessera::detail {
namespace {

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return name.data();
}

std::vector<int> own_cores() {
  std::set<int> cores;
  // Under OMP_PROC_BIND this thread is already bound to one place, and the places hold what the process was given.
  for (int place = 0; place < omp_get_num_places(); ++place) {
    std::vector<int> ids(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, ids.data());
    cores.insert(ids.begin(), ids.end());
  }
  cpu_set_t allowed;
  const bool is_known = sched_getaffinity(0, sizeof(allowed), &allowed) == 0;
  const int count = is_known ? CPU_SETSIZE : static_cast<int>(std::thread::hardware_concurrency());
  for (int core = 0; core < count; ++core) {
    if (!is_known || CPU_ISSET(core, &allowed)) cores.insert(core);
  }
  return {cores.begin(), cores.end()};
}

/// The ranks on one host.
class Host {
 public:
  Host(const std::vector<RankResources>& all_resources, std::vector<int> ranks, std::vector<HostPlace>& places)
      : resources_(all_resources), ranks_(std::move(ranks)), places_(places) {}

  void number_ranks() {
    const int count = static_cast<int>(ranks_.size());
    for (int index = 0; index < count; ++index) {
      HostPlace& place = places_[ranks_[index]];
      place.local_rank = resources_[ranks_[index]].local_rank.value_or(index);
      place.local_size = std::max(count, place.local_rank + 1);
    }
  }

  void share_cores() {
    constexpr double rounding = 1e-6;
    std::map<int, int> users;
    for (const int rank : ranks_) {
      for (const int core : resources_[rank].cores) ++users[core];
    }
    for (const int rank : ranks_) {
      double share = rounding;
      for (const int core : resources_[rank].cores) share += 1.0 / users[core];
      places_[rank].cores = std::max(1, static_cast<int>(share));
    }
  }

  /// Each takes the GPU of its local rank or, if that is taken, the next one with the fewest users. Ranks that see the
  /// fewest GPUs choose first.
  void choose_gpus(bool share_gpus) {
    std::vector<int> order = ranks_;
    std::ranges::stable_sort(order, {}, [&](int rank) { return resources_[rank].gpus.size(); });
    std::map<std::string, std::vector<int>> users;
    for (const int rank : order) {
      const std::vector<std::string>& gpus = resources_[rank].gpus;
      if (gpus.empty()) fail<InputError>("run: rank {} on {} has no usable GPU; `tessera info` says why", rank, name());
      std::vector<int> indices(gpus.size());
      std::iota(indices.begin(), indices.end(), 0);
      std::ranges::rotate(indices, indices.begin() + places_[rank].local_rank % std::ssize(gpus));
      places_[rank].gpu = std::ranges::min(indices, {}, [&](int index) { return users[gpus[index]].size(); });
      users[gpus[places_[rank].gpu]].push_back(rank);
    }
    const auto shared = std::ranges::find_if(users, [](const auto& gpu) { return gpu.second.size() > 1; });
    if (shared == users.end()) return;
    if (!share_gpus) {
      fail<InputError>(
          "run: ranks {} and {} would both use GPU {} on {}; give each rank a GPU of its own (srun --gpus-per-task=1, "
          "or CUDA_VISIBLE_DEVICES), or use fewer ranks, the CPU or, for testing, share_gpus",
          shared->second[0], shared->second[1], shared->first, name());
    }
    for (const int rank : ranks_) places_[rank].host_shares_gpus = true;
  }

 private:
  const std::string& name() const { return resources_[ranks_.front()].host; }

  const std::vector<RankResources>& resources_;
  std::vector<int> ranks_;
  std::vector<HostPlace>& places_;
};

}  // namespace

RankResources own_resources(int gpus, std::optional<int> local_rank) {
  RankResources resources{.host = host_name(), .cores = own_cores(), .local_rank = local_rank};
  for (int gpu = 0; gpu < gpus; ++gpu) resources.gpus.push_back(backend_for(Device::cuda(gpu)).device_uuid(gpu));
  return resources;
}

// CBOR, as a host's name need not be UTF-8.
std::string encode(const RankResources& resources) {
  std::string bytes;
  nlohmann::json::to_cbor(
      nlohmann::json::array({resources.host, resources.gpus, resources.cores, resources.local_rank.value_or(-1)}),
      bytes);
  return bytes;
}

RankResources decode_resources(const std::string& bytes) {
  const nlohmann::json fields = nlohmann::json::from_cbor(bytes);
  const int local_rank = fields.at(3);
  return {fields.at(0), fields.at(1), fields.at(2), local_rank < 0 ? std::nullopt : std::optional(local_rank)};
}

std::vector<HostPlace> place_ranks(const std::vector<RankResources>& all_resources, DeviceType device,
                                   bool share_gpus) {
  std::map<std::string, std::vector<int>> ranks_by_host;
  for (int rank = 0; rank < std::ssize(all_resources); ++rank) ranks_by_host[all_resources[rank].host].push_back(rank);
  std::vector<HostPlace> places(all_resources.size());
  for (const auto& [name, ranks] : ranks_by_host) {
    Host host(all_resources, ranks, places);
    host.number_ranks();
    host.share_cores();
    if (device == DeviceType::cuda) host.choose_gpus(share_gpus);
  }
  return places;
}

int share_of_cores(const dist::ProcessGroup& world) {
  std::vector<RankResources> all_resources;
  for (const std::string& bytes : world.all_gather_bytes(encode(own_resources(0))))
    all_resources.push_back(decode_resources(bytes));
  return place_ranks(all_resources, DeviceType::cpu, false)[world.rank()].cores;
}

Device device_for_rank(DeviceType type, int rank, int ranks, int gpus, bool share_gpus) {
  if (type == DeviceType::cpu) return Device::cpu();
  if (gpus == 0) fail<InputError>("run: there is no usable GPU; `tessera info` says why");
  if (ranks > gpus && !share_gpus) {
    fail<InputError>(
        "run: {} ranks on this machine need as many GPUs, and it has {}; use fewer ranks, the CPU or, "
        "for testing, share_gpus",
        ranks, gpus);
  }
  return Device::cuda(rank % gpus);
}

}  // namespace tessera::detail
