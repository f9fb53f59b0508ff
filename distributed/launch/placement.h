#pragma once

#include <optional>
#include <string>
#include <vector>

#include "distributed/process_group.h"

// Which GPU and how many cores each rank gets, from what all the ranks can see. A launcher may hide some of each, and
// the GPUs that are left are numbered from 0 in every process, so only their UUIDs tell them apart.
namespace tessera::detail {

/// Where a rank runs.
struct Seat {
  std::string host;
  std::vector<std::string> gpus{};  ///< Their UUIDs, by index in this process.
  std::vector<int> cores{};         ///< Those that it may run on.
  std::optional<int> local_rank{};  ///< The launcher's.
};

/// This process's, with its first `gpus` GPUs. It makes a context on none of them.
Seat own_seat(int gpus, std::optional<int> local_rank = {});

std::string encode(const Seat& seat);
Seat decode_seat(const std::string& bytes);

struct HostPlace {
  int local_rank = 0;
  int local_size = 0;
  int cores = 1;  ///< A core counts in equal parts for the ranks that may run on it.
  int gpu = 0;    ///< An index in the rank's own process.
  bool host_shares_gpus = false;
};

/// A place for each rank. Throws InputError if two ranks would use one GPU, unless `share_gpus` allows that.
std::vector<HostPlace> place_ranks(const std::vector<Seat>& seats, DeviceType device, bool share_gpus);

/// This rank's share of the cores, whatever its thread count. A collective over all the ranks of a job.
int share_of_cores(const dist::ProcessGroup& world);

/// The device of one of `ranks` ranks that all see the same `gpus` GPUs. Throws InputError if those are too few.
Device device_for_rank(DeviceType type, int rank, int ranks, int gpus, bool share_gpus);

}  // namespace tessera::detail
