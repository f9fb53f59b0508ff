#pragma once

#include <optional>
#include <string>
#include <vector>

#include "distributed/process_group.h"

// Which GPU and how many cores each rank gets, from what all the ranks can see. A launcher may hide some of each, and
// the GPUs that are left are numbered from 0 in every process, so only their UUIDs tell them apart.
namespace tessera::detail {

/// The host that a rank runs on, and the GPUs and cores that it can see there.
struct RankResources {
  std::string host;
  std::vector<std::string> gpus{};  ///< Their UUIDs, by index in this process.
  std::vector<int> cores{};         ///< Those that it may run on.
  std::optional<int> local_rank{};  ///< The launcher's.
};

/// Describes this process, with its first `gpus` GPUs. It creates a CUDA context on none of them.
RankResources own_resources(int gpus, std::optional<int> local_rank = {});

std::string encode(const RankResources& resources);
RankResources decode_resources(const std::string& bytes);

struct HostPlace {
  int local_rank = 0;
  int local_size = 0;
  int cores = 1;  ///< A core counts in equal parts for the ranks that may run on it.
  int gpu = 0;    ///< An index in the rank's own process.
  bool host_shares_gpus = false;
};

/// Returns a place for each rank. Throws InputError if two ranks would use one GPU, unless `share_gpus` allows that.
std::vector<HostPlace> place_ranks(const std::vector<RankResources>& all_resources, DeviceType device, bool share_gpus);

/// Returns this rank's share of the cores, whatever its thread count. It is a collective over all ranks of a job.
int share_of_cores(const dist::ProcessGroup& world);

/// The device of one of `ranks` ranks that all see the same `gpus` GPUs. Throws InputError if those are too few.
Device device_for_rank(DeviceType type, int rank, int ranks, int gpus, bool share_gpus);

}  // namespace tessera::detail
