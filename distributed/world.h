#pragma once

#include <functional>
#include <optional>

#include "process_group.h"

namespace tessera::dist {

enum class Backend : uint8_t { threads, mpi, nccl };

/// All the ranks of a job.
class World : public ProcessGroup {
 public:
  World(ProcessGroup group, Backend backend, int local_rank, int local_size);

  Backend backend() const { return backend_; }
  /// Among the ranks on this host.
  int local_rank() const { return local_rank_; }
  int local_size() const { return local_size_; }
  /// What this rank has sent so far in all its groups, counted as ring algorithms send it.
  int64_t sent_bytes() const;

 private:
  Backend backend_;
  int local_rank_;
  int local_size_;
};

struct RunOptions {
  std::optional<DeviceType> device{};  ///< Unset: GPUs if there are any.
  /// Unset: NCCL on GPUs; on CPUs, MPI under a launcher and threads otherwise.
  std::optional<Backend> backend{};
  /// How long a rank waits for the others before the job fails.
  double timeout_seconds = 600;
  /// Compares each collective across ranks before it runs, and names any mismatch. It makes the host wait.
  bool check_collectives = false;
  /// Lets several ranks use one GPU. That is slow, and only for testing.
  bool share_gpus = false;
};

/// Runs `function` once per rank: as `ranks` ranks on this machine, or under mpirun, srun or torchrun as this process's
/// rank, in which case `ranks` must be 0 or the launcher's count. Each rank has its own settings, generator and
/// allocator, and `default_device()` is its device. If any rank fails, this throws on all, naming it and the cause.
void run(int ranks, const std::function<void(World&)>& function, const RunOptions& options = {});

}  // namespace tessera::dist
