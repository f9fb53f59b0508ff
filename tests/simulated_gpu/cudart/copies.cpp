// CUDA's entry points that allocate, free and copy.

#include <cstring>

#include "tests/simulated_gpu/cudart/devices.h"
#include "tests/simulated_gpu/cudart/memory.h"
#include "tests/simulated_gpu/cudart/streams.h"
#include "tests/simulated_gpu/simulator.h"

using namespace tessera::test::simulated;

namespace {

cudaError_t check_allocation() {
  const auto lock = lock_runtime();
  current_device();
  return refuse_if_unsafe();
}

/// CUDA may wait for the device here but does not promise to, so this does not.
cudaError_t free_memory(void* address) {
  if (const cudaError_t status = check_allocation()) return status;
  return noted(address == nullptr || release(address) ? cudaSuccess : cudaErrorInvalidValue);
}

cudaError_t queue(cudaStream_t handle, Node node) {
  auto lock = lock_runtime();
  const auto stream = find_stream(handle, current_device());
  return stream == nullptr ? noted(cudaErrorInvalidResourceHandle) : submit(lock, stream, std::move(node));
}

cudaError_t queue_copy(void* target, const void* source, size_t bytes, cudaStream_t stream) {
  return queue(stream, {"a copy", 2 * bytes, [=] {
                          std::memmove(resolve_for_copy(target, bytes), resolve_for_copy(source, bytes), bytes);
                        }});
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): CUDA's names are in another style.

cudaError_t cudaMalloc(void** address, size_t bytes) {
  if (const cudaError_t status = check_allocation()) return status;
  *address = allocate_on(current_device(), bytes);
  return noted(*address == nullptr ? cudaErrorMemoryAllocation : cudaSuccess);
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  if (const cudaError_t status = check_allocation()) return status;
  *address = allocate_pinned(bytes);
  return noted(*address == nullptr ? cudaErrorMemoryAllocation : cudaSuccess);
}

cudaError_t cudaFree(void* address) { return free_memory(address); }
cudaError_t cudaFreeHost(void* address) { return free_memory(address); }

cudaError_t cudaMallocAsync(void** address, size_t bytes, cudaStream_t /*stream*/) {
  return cudaMalloc(address, bytes);
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  return queue(stream, {"cudaFreeAsync", 0, [address] { release(address); }});
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  return queue(stream, {"a memset", bytes, [=] { std::memset(resolve(target, bytes), value, bytes); }});
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  const bool to_device = is_device_address(target);
  const bool from_device = is_device_address(source);
  const cudaMemcpyKind actual = to_device ? (from_device ? cudaMemcpyDeviceToDevice : cudaMemcpyHostToDevice)
                                          : (from_device ? cudaMemcpyDeviceToHost : cudaMemcpyHostToHost);
  if ((kind != actual && kind != cudaMemcpyDefault) || actual == cudaMemcpyHostToHost) {
    return noted(cudaErrorInvalidValue);
  }
  if (actual == cudaMemcpyDeviceToDevice || is_pinned(to_device ? source : target)) {
    return queue_copy(target, source, bytes, stream);
  }

  // With pageable memory the host waits for the stream, which a capture does not allow.
  counts().pageable_bytes += static_cast<int64_t>(bytes);
  if (const cudaError_t status = cudaStreamSynchronize(stream)) return status;
  std::memcpy(to_device ? resolve_for_copy(target, bytes) : target,
              to_device ? source : resolve_for_copy(source, bytes), bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* target, int target_device, const void* source, int source_device, size_t bytes,
                                cudaStream_t stream) {
  if (!is_device(target_device) || !is_device(source_device)) return noted(cudaErrorInvalidDevice);
  if (!has_peer_access(target_device, source_device)) ++counts().staged_peer_copies;
  return queue_copy(target, source, bytes, stream);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
