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
  /// Where rank 0 listens, if MASTER_ADDR and MASTER_PORT say so: on the first of `ports` that is free.
  std::string address{};
  std::vector<int> ports{};
  std::string job{};  ///< Tells this job from others that use the same ports.
};

const char* name_of(Launcher::Kind kind);
/// The innermost launcher: one may run inside another's allocation. A Slurm step of one task is none. Throws
/// InputError for malformed variables.
std::optional<Launcher> detect_launcher(const Environment& environment);

struct JobPlan {
  int size = 1;
  DeviceType device = DeviceType::cpu;
  dist::Backend backend = dist::Backend::threads;
};

/// Throws InputError for an option that is out of range.
void check_run_options(const dist::RunOptions& options);

/// Fills in the defaults of `dist::run`. Throws InputError for a job that cannot run.
JobPlan plan_job(int ranks, const dist::RunOptions& options, const std::optional<Launcher>& launcher, int gpus);

}  // namespace tessera::detail
