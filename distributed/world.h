#pragma once

#include <cstdint>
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
  /// How often the job may start again after a rank dies, throws or hangs. Under a launcher it has no effect.
  int max_restarts = 0;
};

/// Runs `function` once per rank. Without a launcher, it starts `ranks` ranks on this machine. Under mpirun, srun or
/// torchrun, it runs this process's rank, and `ranks` must be 0 or the launcher's count. Each rank has its own
/// settings, generator and allocator, and `default_device()` is its device. If any rank fails, this throws on all of
/// them and names the rank and the cause.
///
/// With `max_restarts`, this process only supervises. Each attempt is a child process that runs the program from
/// `main`, and the program goes on in the attempt in which this call returns. Each restart is reported on stderr. There
/// is none after an InputError, a signal to stop, or three failures in a row at one step.
void run(int ranks, const std::function<void(World&)>& function, const RunOptions& options = {});

/// Returns how often `max_restarts` has restarted the job: 0 in its first attempt, and without that option.
int restart_count();

/// Tells the supervisor of a job with `max_restarts` that the job is alive and has finished `step`. A Trainer calls it
/// after each step, and a Checkpointer when it saves or loads. It is not a collective, and costs almost nothing.
void report_progress(int64_t step);

}  // namespace tessera::dist
