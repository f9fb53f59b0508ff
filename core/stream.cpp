#include "core/stream.h"

#include <utility>

#include "core/dispatch/backend.h"
#include "core/dispatch/context.h"
#include "core/errors/fail.h"
#include "core/graph/recording.h"

namespace tessera {
namespace {

using detail::backend_for;

Stream exchange_current(const Stream& stream) {
  auto& streams = detail::context().current_streams;
  for (Stream& current : streams) {
    if (current.device() == stream.device()) return std::exchange(current, stream);
  }
  streams.push_back(stream);
  return Stream::default_for(stream.device());
}

}  // namespace

Stream::Stream(Device device)
    : device_(device), handle_(backend_for(device).create_stream(device.index()), [device](void* handle) {
        backend_for(device).destroy_stream(device.index(), handle);
      }) {}

Stream Stream::default_for(Device device) {
  Stream stream;
  stream.device_ = device;
  return stream;
}

Stream Stream::from_native(Device device, void* handle) {
  constexpr uintptr_t per_thread_stream = 2;
  if (reinterpret_cast<uintptr_t>(handle) == per_thread_stream) {
    detail::fail("Stream::from_native: cudaStreamPerThread is another stream on each thread; create one instead");
  }
  Stream stream = default_for(device);
  stream.handle_ = std::shared_ptr<void>(std::shared_ptr<void>(), handle);
  return stream;
}

Stream Stream::current(Device device) {
  for (const Stream& stream : detail::context().current_streams) {
    if (stream.device() == device) return stream;
  }
  return default_for(device);
}

void Stream::wait(const Event& event) const {
  detail::graphs::refuse("Stream::wait", "a step keeps to one stream of one GPU; wait before the call");
  if (event.device().type() == device_.type()) {
    backend_for(device_).wait_for_event(device_.index(), native_handle(), event.native_handle());
  } else {
    event.synchronize();
  }
}

void Stream::wait(const Stream& other) const {
  if (other != *this) wait(Event::without_timing(other));
}

void Stream::synchronize() const {
  detail::graphs::refuse("Stream::synchronize", "it makes the host wait; call it between steps");
  backend_for(device_).synchronize_stream(device_.index(), native_handle());
  detail::context().raise_kernel_error(device_);
}

Event::Event(const Stream& stream, bool is_timed)
    : device_(stream.device()),
      is_timed_(is_timed),
      handle_(backend_for(device_).record_event(device_.index(), stream.native_handle(), is_timed),
              [device = device_](void* handle) { backend_for(device).destroy_event(device.index(), handle); }) {}

bool Event::is_done() const { return backend_for(device_).is_event_done(device_.index(), native_handle()); }

void Event::synchronize() const {
  detail::graphs::refuse("Event::synchronize", "it makes the host wait; call it between steps");
  backend_for(device_).synchronize_event(device_.index(), native_handle());
}

double Event::seconds_since(const Event& start) const {
  if (start.device_ != device_) {
    detail::fail("seconds_since: the events are on {} and {}; they must be on one device", device_, start.device_);
  }
  if (!is_timed_ || !start.is_timed_) {
    detail::fail("seconds_since: an event came from Event::without_timing; construct both with Event(stream)");
  }
  start.synchronize();
  synchronize();
  return backend_for(device_).seconds_between(device_.index(), start.native_handle(), native_handle());
}

StreamGuard::StreamGuard(const Stream& stream) : previous_(exchange_current(stream)) {}
StreamGuard::~StreamGuard() { exchange_current(previous_); }

}  // namespace tessera
