#pragma once

namespace tessera {

// Settings belong to the calling thread's rank, and its worker threads inherit them.

/// Requests bit-identical results from run to run, given the same kind of device and, on a CPU, the same thread count.
void set_deterministic(bool enabled);
bool is_deterministic();

/// Controls GPU autotuning, which times a few cuBLASLt or cuDNN kernels for each new problem and caches the fastest on
/// disk. With autotuning off, or in deterministic mode, each library's first suggestion is used.
void set_autotune(bool enabled);
bool is_autotune_enabled();

/// Sets the number of threads for CPU kernels. The default is `OMP_NUM_THREADS`, or else every core.
void set_num_threads(int count);
int get_num_threads();

}  // namespace tessera
