#include "tests/simulated_gpu/cudart/grid.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <span>

#include "tests/simulated_gpu/cudart/devices.h"
#include "tests/simulated_gpu/simulator.h"

namespace tessera::test::simulated {

Position position;

namespace {

enum class Stop : uint8_t { finished, at_barrier, at_exchange };

/// Not a power of two, or the tops of all stacks would compete for the same cache sets.
constexpr size_t stack_bytes = (128 << 10) + 320;

constexpr const char* divergent_warp = "only part of a warp reached a shuffle or barrier";

using ResumePoint = void* [5];

struct Fiber {
  std::byte* stack;  ///< Never freed, as kernels may run while the process exits.
  ResumePoint resume_point;
  Stop stop;
  unsigned source_lane;
  uint64_t sent;
  uint64_t received;
};

std::array<Fiber, max_block_size> fibers;
ResumePoint scheduler;
const std::function<void()>* current_kernel = nullptr;
bool is_without_fibers = false;

Fiber& running_fiber() { return fibers[position.thread.x]; }

// swapcontext would make a system call for every switch, so ucontext only starts a fiber. The compiler's own jumps
// are in turn several times faster than the C library's, and must lie in another function than their targets.
[[gnu::noinline, noreturn]] void jump_to(ResumePoint& point) { __builtin_longjmp(point, 1); }

[[gnu::noinline]] void suspend(Stop reason) {
  if (is_without_fibers) fatal(divergent_warp);
  running_fiber().stop = reason;
  if (__builtin_setjmp(running_fiber().resume_point) == 0) jump_to(scheduler);
}

[[noreturn]] void fiber_main() {
  while (true) {
    (*current_kernel)();
    suspend(Stop::finished);
  }
}

[[gnu::noinline]] void start(Fiber& fiber) {
  fiber.stack = new std::byte[stack_bytes];
  ucontext_t context{};
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack, .ss_flags = 0, .ss_size = stack_bytes};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

[[gnu::noinline]] void resume(unsigned thread) {
  position.thread.x = thread;
  if (__builtin_setjmp(scheduler) != 0) return;
  if (running_fiber().stack == nullptr) start(running_fiber());
  jump_to(running_fiber().resume_point);
}

bool stopped_alike(std::span<const Fiber> threads) {
  return std::all_of(threads.begin(), threads.end(), [&](const Fiber& fiber) { return fiber.stop == threads[0].stop; });
}

/// Up to the next barrier.
void run_warp(unsigned warp, bool backwards, bool is_starting) {
  const std::span lanes(&fibers[warp * warp_size], warp_size);
  const auto thread = [&](unsigned turn) { return warp * warp_size + (backwards ? warp_size - 1 - turn : turn); };
  resume(thread(0));
  // Where the first thread has met no barrier or shuffle the others must not either, and so need no fibers.
  if (is_starting && running_fiber().stop == Stop::finished) {
    is_without_fibers = true;
    for (unsigned turn = 1; turn < warp_size; ++turn) {
      position.thread.x = thread(turn);
      (*current_kernel)();
      running_fiber().stop = Stop::finished;
    }
    is_without_fibers = false;
    return;
  }
  for (unsigned first = 1;; first = 0) {
    for (unsigned turn = first; turn < warp_size; ++turn) resume(thread(turn));
    if (!stopped_alike(lanes)) fatal(divergent_warp);
    if (lanes[0].stop != Stop::at_exchange) return;
    for (Fiber& lane : lanes) lane.received = lanes[lane.source_lane].sent;
  }
}

void run_block(unsigned size, bool backwards) {
  const unsigned warps = size / warp_size;
  for (bool is_starting = true; is_starting || fibers[0].stop == Stop::at_barrier; is_starting = false) {
    for (unsigned i = 0; i < warps; ++i) run_warp(backwards ? warps - 1 - i : i, backwards, is_starting);
    if (!stopped_alike({fibers.data(), size})) fatal("only part of a block reached a barrier");
  }
}

}  // namespace

cudaError_t check_grid(dim3 grid, dim3 block) {
  if (grid.z != 1 || block.y != 1 || block.z != 1 || block.x % warp_size != 0) fatal("this grid is not simulated");
  const bool is_valid = grid.x > 0 && grid.x <= 0x7fffffffU && grid.y > 0 && grid.y <= 0xffffU && block.x > 0 &&
                        block.x <= max_block_size;
  return noted(is_valid ? cudaSuccess : cudaErrorInvalidConfiguration);
}

void run_grid(dim3 grid, unsigned block_size, const std::function<void()>& kernel) {
  current_kernel = &kernel;
  position.grid = grid;
  // A GPU promises no order, so blocks run last to first, and every other block runs its threads that way too.
  for (unsigned y = grid.y; y-- > 0;) {
    for (unsigned x = grid.x; x-- > 0;) {
      position.block = {x, y};
      run_block(block_size, (x + y) % 2 == 0);
    }
  }
}

void barrier() { suspend(Stop::at_barrier); }

uint64_t exchange(uint64_t value, unsigned lane) {
  running_fiber().sent = value;
  running_fiber().source_lane = lane;
  suspend(Stop::at_exchange);
  return running_fiber().received;
}

}  // namespace tessera::test::simulated
