#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

// What the simulated CUDA runtime offers besides CUDA's own entry points: to the stand-ins for NVIDIA's libraries, to
// the kernels and to tests. docs/simulator.md describes the whole.
namespace tessera::test::simulated {

/// Read from the TESSERA_SIMULATED_* variables. A test may change them while no work is queued.
struct Settings {
  enum class Waits : uint8_t { never, some, always };

  uint64_t seed = 0;
  /// When a launch first waits for the whole device, as lazy loading does: `some` is half of all first launches.
  Waits waits = Waits::some;
  int64_t memory_mib = 16384;
  int64_t fail_every = 0;  ///< Every such cudaMalloc finds the device full.
  int64_t deadlock_seconds = 300;
  bool only_counts = false;  ///< Kernels do nothing, and each replayed CUDA graph reports its launches and bytes.
};
Settings& settings();

/// What the process has done so far.
struct Counts {
  std::atomic<uint64_t> contexts = 0;  ///< A bit for each device.
  std::atomic<int64_t> host_waits = 0;
  std::atomic<int64_t> timed_events = 0;
  std::atomic<int64_t> pageable_bytes = 0;      ///< Copied to or from memory that is not pinned.
  std::atomic<int64_t> staged_peer_copies = 0;  ///< Between devices without peer access, so through the host.
  std::atomic<int64_t> graph_launches = 0;
};
Counts& counts();

/// Ends the process, for what a GPU would answer with a fault, a hang or undefined behaviour.
[[noreturn]] void fatal(const std::string& problem);

/// The memory of a tensor.
struct Extent {
  uintptr_t address;
  size_t span;   ///< From the first element to the end of the last.
  size_t bytes;  ///< Of the elements alone.
};
/// Names this thread's next launches, for messages and counts. A launch counts the tensors that it is given.
void describe_launches(std::string name, std::vector<Extent> tensors);

/// Queues `run` as a kernel, with CUDA's checks and its rules for capture. `code` tells kernels apart, and `arguments`
/// holds the device addresses that it gets.
cudaError_t launch(const void* code, cudaStream_t handle, std::span<const std::byte> arguments,
                   std::function<void()> run);

/// Queues work that holds up its stream, but not the device, from the call of `start` until that of its `finish`.
cudaError_t launch_collective(int device, cudaStream_t handle, std::function<void(std::function<void()> finish)> start);

// A device address is not a valid address on the host. Only running work can turn it into one, with these.

/// Ends the process unless the running device owns all the bytes.
std::byte* resolve(const void* address, size_t bytes);
/// Replaces each address among a kernel's arguments that the running device owns. Any other faults when it is used.
void resolve_all(std::span<std::byte> arguments);

/// What the simulated NVRTC gives in place of machine code: this, and then a shared library for the host.
struct HostCodeHeader {
  uint64_t library_bytes;
};

}  // namespace tessera::test::simulated
