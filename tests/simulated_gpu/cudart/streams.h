#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "tests/simulated_gpu/cudart/scheduler.h"

// Streams as CUDA's entry points see them: a queue, or during a capture a list. All of it needs the scheduler's lock.
namespace tessera::test::simulated {

/// A kernel or a copy, with the addresses and arguments that it was given.
struct Node {
  std::string name;
  size_t bytes = 0;
  std::function<void()> run;
};

struct Capture {
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  bool is_spoilt = false;
  std::vector<Node> nodes{};
};

struct Stream : Queue {
  std::unique_ptr<Capture> capture{};
};

inline Scheduler::Lock lock_runtime() { return Scheduler::Lock(Scheduler::instance().mutex); }

/// Null for a handle that was never created, or has been destroyed. The null handle is `device`'s default stream.
std::shared_ptr<Stream> find_stream(cudaStream_t handle, int device);
/// Queues the node, or adds it to the stream's capture.
cudaError_t submit(Scheduler::Lock& lock, const std::shared_ptr<Stream>& stream, Node node);

// Each of these refuses a call that CUDA forbids now, and spoils the captures that forbid it.

/// For a call that waits for, or asks about, this stream.
cudaError_t refuse_if_capturing(Stream& stream);
/// For a call that waits for the whole device.
cudaError_t refuse_if_any_captures(int device);
/// For a call that only relaxed captures allow, such as an allocation.
cudaError_t refuse_if_unsafe();
bool any_captures(int device);

}  // namespace tessera::test::simulated
