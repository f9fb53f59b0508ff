// CUDA's entry points for capturing and replaying graphs.

#include <fmt/core.h>

#include <map>
#include <utility>

#include "tests/simulated_gpu/cudart/devices.h"
#include "tests/simulated_gpu/cudart/streams.h"
#include "tests/simulated_gpu/simulator.h"

using namespace tessera::test::simulated;

// NOLINTBEGIN(readability-identifier-naming): CUDA's headers leave these types for the runtime to define.
struct CUgraph_st {
  int device;
  std::vector<Node> nodes;
};
struct CUgraphExec_st : CUgraph_st {
  bool has_run = false;
};
// NOLINTEND(readability-identifier-naming)

namespace {

void print_counts(const std::vector<Node>& nodes) {
  struct Sum {
    size_t launches = 0;
    size_t bytes = 0;
  };
  std::map<std::string, Sum> by_name;
  Sum total;
  for (const Node& node : nodes) {
    for (Sum* sum : {&by_name[node.name], &total}) *sum = {sum->launches + 1, sum->bytes + node.bytes};
  }
  for (const auto& [name, sum] : by_name) fmt::print(stderr, "{:6} {:14}  {}\n", sum.launches, sum.bytes, name);
  fmt::print(stderr, "simulated GPU: a replayed graph has {} launches and {} bytes\n", total.launches, total.bytes);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): CUDA's names are in another style.

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  const auto lock = lock_runtime();
  const auto stream = find_stream(handle, current_device());
  if (stream == nullptr) return noted(cudaErrorInvalidResourceHandle);
  if (stream->is_default) return noted(cudaErrorStreamCaptureUnsupported);
  if (stream->capture != nullptr) return noted(cudaErrorIllegalState);
  stream->capture = std::make_unique<Capture>(Capture{mode, std::this_thread::get_id()});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  const auto lock = lock_runtime();
  *graph = nullptr;
  const auto stream = find_stream(handle, current_device());
  if (stream == nullptr) return noted(cudaErrorInvalidResourceHandle);
  const std::unique_ptr<Capture> capture = std::move(stream->capture);
  if (capture == nullptr) return noted(cudaErrorIllegalState);
  if (capture->is_spoilt) return noted(cudaErrorStreamCaptureInvalidated);
  *graph = new CUgraph_st{stream->device, std::move(capture->nodes)};
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long /*flags*/) {
  current_device();
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  auto lock = lock_runtime();
  const auto stream = find_stream(handle, current_device());
  if (stream == nullptr || stream->device != executable->device) return noted(cudaErrorInvalidResourceHandle);
  if (const cudaError_t status = refuse_if_capturing(*stream)) return status;
  ++counts().graph_launches;
  if (settings().only_counts && !std::exchange(executable->has_run, true)) print_counts(executable->nodes);
  for (const Node& node : executable->nodes) submit(lock, stream, node);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  current_device();
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  current_device();
  delete executable;
  return cudaSuccess;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
