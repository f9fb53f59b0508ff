#pragma once

#include <functional>
#include <optional>

#include "process_group.h"

namespace tessera::dist {

enum class Backend : uint8_t { threads, mpi, nccl };

/// The process group of all the ranks in a job.
class World : public ProcessGroup {
 public:
  World(ProcessGroup group, Backend backend, int local_rank, int local_size);

  Backend backend() const { return backend_; }
  /// Returns this rank's index among the ranks on its host.
  int local_rank() const { return local_rank_; }
  int local_size() const { return local_size_; }
  /// Returns the bytes that this rank has sent in all its groups, counted as ring algorithms would send them.
  int64_t sent_bytes() const;

 private:
  Backend backend_;
  int local_rank_;
  int local_size_;
};

struct RunOptions {
  std::optional<DeviceType> device{};  ///< The default is GPUs, if there are any.
  /// The default is NCCL on GPUs. On CPUs it is MPI under a launcher, and threads otherwise.
  std::optional<Backend> backend{};
  /// How long a rank waits for the others before the job fails.
  double timeout_seconds = 600;
  /// Compares each collective across ranks before it runs, and reports any mismatch. This blocks the host.
  bool check_collectives = false;
  /// Lets several ranks use one GPU. That is slow, and only for testing.
  bool share_gpus = false;
};

/// Runs `function` once per rank. Without a launcher, it starts `ranks` ranks on this machine. Under mpirun, srun or
/// torchrun, it runs this process's rank, and `ranks` must be 0 or the launcher's count. Each rank has its own
/// settings, generator and allocator, and `default_device()` is its device. If any rank fails, this throws on all of
/// them and names the rank and the cause.
void run(int ranks, const std::function<void(World&)>& function, const RunOptions& options = {});

}  // namespace tessera::dist
