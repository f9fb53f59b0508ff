#include "tests/emulated_gpu/grid.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <memory>
#include <mutex>
#include <span>

namespace tessera::test::emulated {

Position position;

namespace {

enum class Stop : uint8_t { finished, at_barrier, at_exchange };

/// Not a power of two, or the tops of all stacks would compete for the same cache sets.
constexpr size_t stack_bytes = (128 << 10) + 320;

struct Fiber {
  std::unique_ptr<std::byte[]> stack;
  std::jmp_buf resume_point;
  Stop stop;
  unsigned source_lane;
  uint64_t sent;
  uint64_t received;
};

std::array<Fiber, max_block_size> fibers;
std::jmp_buf scheduler;
const std::function<void()>* current_kernel = nullptr;

Fiber& running() { return fibers[position.thread.x]; }

// swapcontext would make a system call for every switch, so ucontext only starts a fiber.
// NOLINTBEGIN(modernize-avoid-setjmp-longjmp)
[[gnu::noinline]] void suspend(Stop reason) {
  running().stop = reason;
  if (_setjmp(running().resume_point) == 0) _longjmp(scheduler, 1);
}

[[noreturn]] void fiber_main() {
  while (true) {
    (*current_kernel)();
    suspend(Stop::finished);
  }
}

[[gnu::noinline]] void start(Fiber& fiber) {
  fiber.stack = std::make_unique_for_overwrite<std::byte[]>(stack_bytes);
  ucontext_t context{};
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = stack_bytes};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

[[gnu::noinline]] void resume(unsigned thread) {
  position.thread.x = thread;
  if (_setjmp(scheduler) != 0) return;
  if (running().stack == nullptr) start(running());
  _longjmp(running().resume_point, 1);
}
// NOLINTEND(modernize-avoid-setjmp-longjmp)

bool stopped_alike(std::span<const Fiber> threads) {
  return std::all_of(threads.begin(), threads.end(), [&](const Fiber& fiber) { return fiber.stop == threads[0].stop; });
}

/// Up to the next barrier. False if the threads of the warp part ways.
bool run_warp(unsigned warp, bool backwards) {
  const std::span lanes(&fibers[warp * warp_size], warp_size);
  while (true) {
    for (unsigned i = 0; i < warp_size; ++i) resume(warp * warp_size + (backwards ? warp_size - 1 - i : i));
    if (!stopped_alike(lanes)) return false;
    if (lanes[0].stop != Stop::at_exchange) return true;
    for (Fiber& lane : lanes) lane.received = lanes[lane.source_lane].sent;
  }
}

const char* run_block(unsigned size, bool backwards) {
  const unsigned warps = size / warp_size;
  do {
    for (unsigned i = 0; i < warps; ++i) {
      if (!run_warp(backwards ? warps - 1 - i : i, backwards))
        return "only part of a warp reached a shuffle or barrier";
    }
    if (!stopped_alike({fibers.data(), size})) return "only part of a block reached a barrier";
  } while (fibers[0].stop == Stop::at_barrier);
  return nullptr;
}

}  // namespace

const char* run_grid(Dim grid, unsigned block_size, const std::function<void()>& kernel) {
  if (grid.x == 0 || grid.x > 0x7fffffffU || grid.y == 0 || grid.y > 0xffffU) return "the grid has an invalid size";
  if (block_size == 0 || block_size > max_block_size || block_size % warp_size != 0)
    return "the block has an invalid size";

  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  current_kernel = &kernel;
  position.grid = grid;
  // A GPU promises no order, so blocks run last to first, and every other block runs its threads that way too.
  for (unsigned y = grid.y; y-- > 0;) {
    for (unsigned x = grid.x; x-- > 0;) {
      position.block = {x, y};
      if (const char* problem = run_block(block_size, (x + y) % 2 == 0)) {
        for (Fiber& fiber : fibers) fiber.stack.reset();
        return problem;
      }
    }
  }
  return nullptr;
}

void barrier() { suspend(Stop::at_barrier); }

uint64_t exchange(uint64_t value, unsigned lane) {
  running().sent = value;
  running().source_lane = lane;
  suspend(Stop::at_exchange);
  return running().received;
}

}  // namespace tessera::test::emulated
