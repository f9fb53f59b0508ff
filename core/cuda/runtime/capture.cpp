#include "core/cuda/runtime/capture.h"

#include <condition_variable>
#include <mutex>
#include <utility>

#include "core/cuda/runtime/runtime.h"
#include "core/errors/fail.h"

namespace tessera::detail::cuda {
namespace {

using GraphHandle = std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)>;
using ExecutableHandle = std::unique_ptr<CUgraphExec_st, decltype(&cudaGraphExecDestroy)>;

struct Captures {
  static Captures& instance() {
    static Captures& captures = *new Captures;
    return captures;
  }

  std::mutex mutex;
  std::condition_variable ended;
  int under_way = 0;
  std::vector<std::function<void()>> deferred;
};

class CountedCapture {
 public:
  CountedCapture() {
    const std::lock_guard lock(all_.mutex);
    ++all_.under_way;
  }
  ~CountedCapture() {
    const std::lock_guard lock(all_.mutex);
    if (--all_.under_way > 0) return;
    for (const auto& action : std::exchange(all_.deferred, {})) action();
    all_.ended.notify_all();
  }
  CountedCapture(const CountedCapture&) = delete;
  CountedCapture& operator=(const CountedCapture&) = delete;

 private:
  Captures& all_ = Captures::instance();
};

/// Ends a capture however its launches end, since a stream that is left capturing can never be used or destroyed.
class Capturing {
 public:
  explicit Capturing(const Stream& stream) : stream_(static_cast<cudaStream_t>(stream.native_handle())) {
    // Relaxed, as the allocator may call cudaMalloc, and other threads load data and watch collectives meanwhile.
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed), "beginning a CUDA graph");
  }
  ~Capturing() {
    if (stream_ == nullptr) return;
    cudaGraph_t unfinished = nullptr;
    if (cudaStreamEndCapture(stream_, &unfinished) == cudaSuccess) cudaGraphDestroy(unfinished);
    cudaGetLastError();
  }
  Capturing(const Capturing&) = delete;
  Capturing& operator=(const Capturing&) = delete;

  GraphHandle end() {
    cudaGraph_t graph = nullptr;
    check(cudaStreamEndCapture(std::exchange(stream_, nullptr), &graph), "ending a CUDA graph");
    return {graph, cudaGraphDestroy};
  }

 private:
  cudaStream_t stream_;
};

class CudaGraph final : public Capture {
 public:
  CudaGraph(Backend& backend, std::span<const Launch> launches) : device_(launches.front().stream.device()) {
    const Stream stream = Stream::current(device_);
    const CountedCapture counted;
    Capturing capturing(stream);
    for (Launch work : launches) {
      work.stream = stream;
      try {
        backend.run(work);
      } catch (const OutOfMemoryError&) {
        throw;
      } catch (const Error& error) {
        fail(
            "graph: {} cannot be part of a CUDA graph ({}); a custom kernel must only queue work on the stream that it "
            "is given, or else GraphOptions::capture must be off",
            work.op.name(), error.what());
      }
    }
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, capturing.end().get(), 0), "instantiating a CUDA graph");
    executable_.reset(executable);
  }

  void replay(void* stream) override {
    check(cudaSetDevice(device_.index()), "cudaSetDevice");
    check(cudaGraphLaunch(executable_.get(), static_cast<cudaStream_t>(stream)), "replaying a CUDA graph");
  }

 private:
  Device device_;
  ExecutableHandle executable_{nullptr, cudaGraphExecDestroy};
};

}  // namespace

std::unique_ptr<Capture> capture_graph(Backend& backend, std::span<const Launch> launches) {
  return std::make_unique<CudaGraph>(backend, launches);
}

void now_or_after_captures(std::function<void()> action) noexcept {
  Captures& all = Captures::instance();
  const std::lock_guard lock(all.mutex);
  all.under_way == 0 ? action() : all.deferred.push_back(std::move(action));
}

void between_captures(const std::function<void()>& action) {
  Captures& all = Captures::instance();
  std::unique_lock lock(all.mutex);
  all.ended.wait(lock, [&] { return all.under_way == 0; });
  action();
}

}  // namespace tessera::detail::cuda
