#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "distributed/world.h"

// How a job is laid out, as pure functions of the environment and the options.
namespace tessera::detail {

using Environment = std::function<std::optional<std::string>(const char* name)>;
/// An empty variable counts as unset.
std::optional<std::string> current_environment(const char* name);
/// Throws InputError unless the variable is unset or a whole number from 0 up.
std::optional<int> count_from(const Environment& environment, const char* name);

/// The program that started this process as one rank of a job.
struct Launcher {
  enum class Kind : uint8_t { torchrun, mpirun, srun };

  Kind kind = Kind::mpirun;
  int rank = 0;
  int size = 1;
  std::optional<int> local_rank{};
  /// Where rank 0 listens, if MASTER_ADDR and MASTER_PORT say so.
  std::string address{};
  int port = 0;
};

const char* name_of(Launcher::Kind kind);
/// The innermost launcher: one may run inside another's allocation. Throws InputError for malformed variables.
std::optional<Launcher> detect_launcher(const Environment& environment);

struct JobPlan {
  int size = 1;
  DeviceType device = DeviceType::cpu;
  dist::Backend backend = dist::Backend::threads;
};

/// Fills in the defaults of `dist::run`. Throws InputError for a job that cannot run.
JobPlan plan_job(int ranks, const dist::RunOptions& options, const std::optional<Launcher>& launcher, int gpus);

/// Where a rank's process runs.
struct Seat {
  std::string host;
  std::string visible_gpus;
};

struct HostPlace {
  int local_rank = 0;
  int local_size = 0;
  int gpu_users = 0;  ///< The ranks on this host that see the same GPUs.
};

HostPlace place_among(const std::vector<Seat>& seats, int rank);

/// The device of a rank that sees `gpus` GPUs, as do `gpu_users` ranks in all. Throws InputError if they are too few.
Device device_for_rank(DeviceType type, int local_rank, int gpu_users, int gpus, bool share_gpus);

}  // namespace tessera::detail
