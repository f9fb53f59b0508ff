#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>

// CUDA's execution model on one CPU thread. Blocks run one after another. Their threads are fibers, and each runs as
// far ahead of the others as the model allows, so that a missing barrier gives a wrong result.
namespace tessera::test::simulated {

inline constexpr unsigned warp_size = 32;
inline constexpr unsigned max_block_size = 1024;

/// Of the running thread.
struct Position {
  dim3 grid;
  dim3 block;
  dim3 thread;
};
extern Position position;

cudaError_t check_grid(dim3 grid, dim3 block);
/// Runs `kernel` once for each thread of a grid of one-dimensional blocks.
void run_grid(dim3 grid, unsigned block_size, const std::function<void()>& kernel);

/// Waits for all threads of the block.
void barrier();
/// Waits for all threads of the warp, and returns the value that `lane` passed.
uint64_t exchange(uint64_t value, unsigned lane);

}  // namespace tessera::test::simulated
