#pragma once

namespace tessera {

// Settings belong to the calling thread's rank, and its workers inherit them.

/// Asks for bit-equal results from run to run on one kind of device and, on a CPU, one thread count.
void set_deterministic(bool enabled);
bool is_deterministic();

/// Has a GPU time cuBLASLt's and cuDNN's best few kernels for each new problem, and keeps the winners on disk. Off, or
/// when results are to be deterministic, it takes each library's first suggestion.
void set_autotune(bool enabled);
bool is_autotune_enabled();

/// Threads that a CPU kernel may use. The default is OpenMP's: `OMP_NUM_THREADS`, or else every core.
void set_num_threads(int count);
int get_num_threads();

}  // namespace tessera
