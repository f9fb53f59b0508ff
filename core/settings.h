#pragma once

namespace tessera {

// Settings belong to the calling thread's rank, and its workers inherit them.

/// Asks for bit-equal results from run to run on one kind of device and, on a CPU, one thread count.
void set_deterministic(bool enabled);
bool is_deterministic();

/// Threads that a CPU kernel may use. The default is OpenMP's: `OMP_NUM_THREADS`, or else every core.
void set_num_threads(int count);
int get_num_threads();

}  // namespace tessera
