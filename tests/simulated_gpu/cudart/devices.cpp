// CUDA's entry points for devices and errors. The devices have an H100's attributes, so that work is divided as there.

#include "tests/simulated_gpu/cudart/devices.h"

#include <array>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <sstream>
#include <utility>

#include "tests/simulated_gpu/simulator.h"

namespace tessera::test::simulated {
namespace {

constexpr int most_devices = 64;
constexpr int capability = 9;
constexpr int multiprocessors = 132;

thread_local int thread_device = 0;
thread_local cudaError_t last_error = cudaSuccess;
std::array<std::atomic<uint64_t>, most_devices> peers_by_device;

/// The machine's number for each device that the process sees. As in CUDA, the list ends at its first bad entry.
std::vector<int> find_visible() {
  const int64_t installed = number_from("TESSERA_SIMULATED_GPUS", 1);
  if (installed > most_devices) fatal("at most 64 GPUs can be simulated");
  // As a cgroup of Slurm's does, this hides devices and numbers the rest from 0, beneath CUDA_VISIBLE_DEVICES.
  const auto hidden = static_cast<int>(std::min(number_from("TESSERA_SIMULATED_HIDDEN_GPUS", 0), installed));
  std::vector<int> visible;
  if (const char* list = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream entries(list);
    for (int entry = 0; entries >> entry && entry >= 0 && entry < installed - hidden; entries.ignore()) {
      visible.push_back(hidden + entry);
    }
  } else {
    visible.resize(installed - hidden);
    std::iota(visible.begin(), visible.end(), hidden);
  }
  return visible;
}

const std::vector<int>& visible_devices() {
  static const auto& visible = *new std::vector(find_visible());
  return visible;
}

std::pair<const char*, const char*> describe(cudaError_t error) {
#define TESSERA_DESCRIBE(name, words) \
  if (error == name) return {#name, words};
  TESSERA_DESCRIBE(cudaSuccess, "no error")
  TESSERA_DESCRIBE(cudaErrorInvalidValue, "an invalid argument")
  TESSERA_DESCRIBE(cudaErrorMemoryAllocation, "no memory left")
  TESSERA_DESCRIBE(cudaErrorInvalidConfiguration, "an invalid grid or block")
  TESSERA_DESCRIBE(cudaErrorNoDevice, "no device")
  TESSERA_DESCRIBE(cudaErrorInvalidDevice, "a device that does not exist")
  TESSERA_DESCRIBE(cudaErrorInvalidResourceHandle, "a stream or event that is gone, untimed or on another device")
  TESSERA_DESCRIBE(cudaErrorNotReady, "unfinished work")
  TESSERA_DESCRIBE(cudaErrorPeerAccessAlreadyEnabled, "peer access that is already enabled")
  TESSERA_DESCRIBE(cudaErrorPeerAccessUnsupported, "no peer access between these devices")
  TESSERA_DESCRIBE(cudaErrorIllegalState, "a stream that is in the wrong state")
  TESSERA_DESCRIBE(cudaErrorStreamCaptureUnsupported, "a call that is not permitted during a capture")
  TESSERA_DESCRIBE(cudaErrorStreamCaptureInvalidated, "a capture that an earlier error has spoilt")
  TESSERA_DESCRIBE(cudaErrorStreamCaptureIsolation, "a wait that crosses the boundary of a capture")
  TESSERA_DESCRIBE(cudaErrorStreamCaptureImplicit, "use of the default stream while a blocking stream captures")
  TESSERA_DESCRIBE(cudaErrorCapturedEvent, "an event that was recorded during a capture")
#undef TESSERA_DESCRIBE
  return {"cudaErrorUnknown", "an unknown error"};
}

}  // namespace

int current_device() {
  counts().contexts |= uint64_t{1} << thread_device;
  return thread_device;
}

bool is_device(int device) { return device >= 0 && device < std::ssize(visible_devices()); }

bool has_peer_access(int device, int peer) { return (peers_by_device.at(device) >> peer & 1U) != 0; }

cudaError_t noted(cudaError_t status) {
  if (status != cudaSuccess) last_error = status;
  return status;
}

}  // namespace tessera::test::simulated

using namespace tessera::test::simulated;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): CUDA's names are in another style.

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorName(cudaError_t error) { return describe(error).first; }
const char* cudaGetErrorString(cudaError_t error) { return describe(error).second; }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = static_cast<int>(visible_devices().size());
  return noted(*count == 0 ? cudaErrorNoDevice : cudaSuccess);
}

cudaError_t cudaGetDevice(int* device) {
  *device = thread_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!is_device(device)) return noted(cudaErrorInvalidDevice);
  thread_device = device;
  current_device();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (!is_device(device)) return noted(cudaErrorInvalidDevice);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = capability;
      return cudaSuccess;
    case cudaDevAttrComputeCapabilityMinor:
      *value = 0;
      return cudaSuccess;
    case cudaDevAttrMultiProcessorCount:
      *value = multiprocessors;
      return cudaSuccess;
    default:
      fatal("device attribute " + std::to_string(attribute) + " is not simulated");
  }
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!is_device(device)) return noted(cudaErrorInvalidDevice);
  *properties = {};
  std::strcpy(properties->name, "not a GPU: simulated on the CPU");
  std::strcpy(properties->uuid.bytes, "simulated");
  properties->uuid.bytes[15] = static_cast<char>(visible_devices()[device]);
  properties->totalGlobalMem = static_cast<size_t>(settings().memory_mib) << 20U;
  properties->major = capability;
  properties->multiProcessorCount = multiprocessors;
  return cudaSuccess;
}

// Only within groups of four, so that both answers occur.
cudaError_t cudaDeviceCanAccessPeer(int* can_access, int device, int peer) {
  if (!is_device(device) || !is_device(peer)) return noted(cudaErrorInvalidDevice);
  *can_access = device != peer && visible_devices()[device] / 4 == visible_devices()[peer] / 4 ? 1 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  const int device = current_device();
  int can_access = 0;
  cudaDeviceCanAccessPeer(&can_access, device, peer);
  if (can_access == 0) return noted(cudaErrorInvalidDevice);
  const uint64_t bit = uint64_t{1} << peer;
  return noted((peers_by_device.at(device).fetch_or(bit) & bit) != 0 ? cudaErrorPeerAccessAlreadyEnabled : cudaSuccess);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
