// CUDA's entry points for streams and events.

#include "tests/simulated_gpu/cudart/streams.h"

#include <algorithm>
#include <map>

#include "tests/simulated_gpu/cudart/devices.h"
#include "tests/simulated_gpu/simulator.h"

namespace tessera::test::simulated {
namespace {

struct Event {
  int device;
  bool is_timed;
  bool is_captured = false;
  Mark mark{};
};

/// Handles are numbers that are never given out twice.
struct Handles {
  std::map<int, std::shared_ptr<Stream>> default_streams;
  std::map<cudaStream_t, std::shared_ptr<Stream>> streams;
  std::map<cudaEvent_t, Event> events;
  uintptr_t last = 0x1000;
};

Handles& handles() {
  static auto& instance = *new Handles;
  return instance;
}

template <class Predicate>
bool spoil_captures(const Predicate& forbids) {
  bool any = false;
  for (const auto& [handle, stream] : handles().streams) {
    if (stream->capture != nullptr && forbids(*stream)) any = stream->capture->is_spoilt = true;
  }
  return any;
}

cudaError_t refuse_if_implicit(const Stream& stream) {
  const auto takes_turns = [&](const Stream& other) { return other.is_blocking && other.device == stream.device; };
  return noted(stream.is_default && spoil_captures(takes_turns) ? cudaErrorStreamCaptureImplicit : cudaSuccess);
}

Event* find_event(cudaEvent_t handle) {
  current_device();
  const auto found = handles().events.find(handle);
  return found == handles().events.end() ? nullptr : &found->second;
}

/// For a call by which the host looks at an event.
cudaError_t check_event(const Event* event) {
  if (event == nullptr) return noted(cudaErrorInvalidResourceHandle);
  return event->is_captured ? noted(cudaErrorCapturedEvent) : refuse_if_unsafe();
}

bool is_done(const Event& event) { return event.mark == nullptr || event.mark->is_done; }

}  // namespace

std::shared_ptr<Stream> find_stream(cudaStream_t handle, int device) {
  if (handle != nullptr && handle != cudaStreamLegacy) {
    const auto found = handles().streams.find(handle);
    return found == handles().streams.end() ? nullptr : found->second;
  }
  std::shared_ptr<Stream>& stream = handles().default_streams[device];
  if (stream == nullptr) stream = std::make_shared<Stream>(Stream{{.device = device, .is_default = true}});
  return stream;
}

cudaError_t submit(Scheduler::Lock& lock, const std::shared_ptr<Stream>& stream, Node node) {
  if (const cudaError_t status = refuse_if_implicit(*stream)) return status;
  if (stream->capture == nullptr) {
    Scheduler::instance().submit(lock, stream, {std::move(node.name), std::move(node.run)});
  } else if (stream->capture->is_spoilt) {
    return noted(cudaErrorStreamCaptureInvalidated);
  } else {
    stream->capture->nodes.push_back(std::move(node));
  }
  return cudaSuccess;
}

cudaError_t refuse_if_capturing(Stream& stream) {
  if (stream.capture == nullptr) return refuse_if_implicit(stream);
  stream.capture->is_spoilt = true;
  return noted(cudaErrorStreamCaptureUnsupported);
}

cudaError_t refuse_if_any_captures(int device) {
  const bool is_refused = spoil_captures([&](const Stream& stream) { return stream.device == device; });
  return noted(is_refused ? cudaErrorStreamCaptureUnsupported : cudaSuccess);
}

cudaError_t refuse_if_unsafe() {
  const bool is_refused = spoil_captures([](const Stream& stream) {
    const Capture& capture = *stream.capture;
    return capture.mode == cudaStreamCaptureModeGlobal ||
           (capture.mode == cudaStreamCaptureModeThreadLocal && capture.thread == std::this_thread::get_id());
  });
  return noted(is_refused ? cudaErrorStreamCaptureUnsupported : cudaSuccess);
}

bool any_captures(int device) {
  return std::ranges::any_of(
      handles().streams, [&](const auto& entry) { return entry.second->capture && entry.second->device == device; });
}

}  // namespace tessera::test::simulated

using namespace tessera::test::simulated;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): CUDA's names are in another style.

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  const auto lock = lock_runtime();
  *handle = reinterpret_cast<cudaStream_t>(++handles().last);
  handles().streams[*handle] =
      std::make_shared<Stream>(Stream{{.device = current_device(), .is_blocking = flags != cudaStreamNonBlocking}});
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* handle) { return cudaStreamCreateWithFlags(handle, cudaStreamDefault); }

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  const auto lock = lock_runtime();
  current_device();
  return noted(handles().streams.erase(handle) == 1 ? cudaSuccess : cudaErrorInvalidResourceHandle);
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  auto lock = lock_runtime();
  const auto stream = find_stream(handle, current_device());
  if (stream == nullptr) return noted(cudaErrorInvalidResourceHandle);
  if (const cudaError_t status = refuse_if_capturing(*stream)) return status;
  ++counts().host_waits;
  Scheduler::instance().wait(lock, {stream->last});
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  auto lock = lock_runtime();
  if (const cudaError_t status = refuse_if_any_captures(current_device())) return status;
  ++counts().host_waits;
  Scheduler::instance().wait_for_device(lock, current_device());
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event_handle, unsigned /*flags*/) {
  auto lock = lock_runtime();
  const auto stream = find_stream(handle, current_device());
  const Event* event = find_event(event_handle);
  if (stream == nullptr || event == nullptr) return noted(cudaErrorInvalidResourceHandle);
  if (event->is_captured) fatal("a capture that spans several streams is not simulated");
  if (stream->capture != nullptr) {
    stream->capture->is_spoilt = true;
    return noted(cudaErrorStreamCaptureIsolation);
  }
  if (const cudaError_t status = refuse_if_implicit(*stream)) return status;
  Scheduler::instance().submit(lock, stream, {.name = "a wait", .waits_for = {event->mark}});
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  const auto lock = lock_runtime();
  const bool is_timed = (flags & cudaEventDisableTiming) == 0;
  if (is_timed) ++counts().timed_events;
  *handle = reinterpret_cast<cudaEvent_t>(++handles().last);
  handles().events[*handle] = {current_device(), is_timed};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, cudaEventDefault); }

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  const auto lock = lock_runtime();
  current_device();
  return noted(handles().events.erase(handle) == 1 ? cudaSuccess : cudaErrorInvalidResourceHandle);
}

cudaError_t cudaEventRecord(cudaEvent_t event_handle, cudaStream_t handle) {
  auto lock = lock_runtime();
  const auto stream = find_stream(handle, current_device());
  Event* event = find_event(event_handle);
  if (stream == nullptr || event == nullptr || event->device != stream->device) {
    return noted(cudaErrorInvalidResourceHandle);
  }
  if (const cudaError_t status = refuse_if_implicit(*stream)) return status;
  event->is_captured = stream->capture != nullptr;
  if (!event->is_captured) event->mark = Scheduler::instance().submit(lock, stream, {.name = "an event"});
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  const auto lock = lock_runtime();
  const Event* event = find_event(handle);
  if (const cudaError_t status = check_event(event)) return status;
  return noted(is_done(*event) ? cudaSuccess : cudaErrorNotReady);
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  auto lock = lock_runtime();
  const Event* event = find_event(handle);
  if (const cudaError_t status = check_event(event)) return status;
  ++counts().host_waits;
  Scheduler::instance().wait(lock, {event->mark});
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start_handle, cudaEvent_t end_handle) {
  const auto lock = lock_runtime();
  const Event* start = find_event(start_handle);
  const Event* end = find_event(end_handle);
  for (const Event* event : {start, end}) {
    if (const cudaError_t status = check_event(event)) return status;
    if (!event->is_timed || event->mark == nullptr) return noted(cudaErrorInvalidResourceHandle);
    if (!is_done(*event)) return noted(cudaErrorNotReady);
  }
  if (start->device != end->device) return noted(cudaErrorInvalidResourceHandle);
  *milliseconds = static_cast<float>(1e3 * (end->mark->seconds - start->mark->seconds));
  return cudaSuccess;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
