#pragma once

#include <cstdint>
#include <functional>

// CUDA's execution model on one CPU thread. Blocks run one after another. Their threads are fibers, and each runs as
// far ahead of the others as the model allows, so that a missing barrier gives a wrong result.
namespace tessera::test::emulated {

inline constexpr unsigned warp_size = 32;
inline constexpr unsigned max_block_size = 1024;

struct Dim {
  constexpr Dim(unsigned width = 1, unsigned height = 1) : x(width), y(height) {}

  unsigned x;
  unsigned y;
};

/// Of the running thread.
struct Position {
  Dim grid;
  Dim block;
  Dim thread;
};
extern Position position;

/// Runs `kernel` once for each thread of a grid of one-dimensional blocks. Returns null, or the rule that was broken.
const char* run_grid(Dim grid, unsigned block_size, const std::function<void()>& kernel);

/// Waits for all threads of the block.
void barrier();
/// Waits for all threads of the warp, and returns the value that `lane` passed.
uint64_t exchange(uint64_t value, unsigned lane);

}  // namespace tessera::test::emulated
