#pragma once

#include <memory>

#include "device.h"

namespace tessera {

class Event;

/// A queue of work on a device. Copies refer to the same queue. CPU work runs immediately, so CPU streams never wait. A
/// tensor may be used on any stream: its memory is reused only after every stream has finished with it.
class Stream {
 public:
  /// Creates a handle to the CPU's default stream.
  Stream() = default;
  /// Creates a new stream on `device`.
  explicit Stream(Device device);

  static Stream default_for(Device device);
  /// Wraps the caller's `cudaStream_t`. It must outlive every tensor created or used on it, including a model's
  /// weights, so keep it for the life of the program. `cudaStreamPerThread` is rejected, as it is many streams.
  static Stream from_native(Device device, void* handle);
  /// Returns the stream that this thread's operations on `device` use.
  static Stream current(Device device);

  Device device() const { return device_; }
  /// Returns the `cudaStream_t` on a GPU, or null for a default stream.
  void* native_handle() const { return handle_.get(); }

  /// Makes later work on this stream wait for the event. It does not block the host.
  void wait(const Event& event) const;
  void wait(const Stream& other) const;
  /// Blocks the host until the stream is idle, and throws any error that a kernel reported.
  void synchronize() const;

  friend bool operator==(const Stream&, const Stream&) = default;

 private:
  Device device_;
  std::shared_ptr<void> handle_;
};

/// Marks the point that a stream had reached when the event was created.
class Event {
 public:
  explicit Event(const Stream& stream) : Event(stream, true) {}
  /// Creates an event that only orders work. A GPU records it faster, but `seconds_since` rejects it.
  static Event without_timing(const Stream& stream) { return {stream, false}; }

  bool is_done() const;
  void synchronize() const;
  /// Waits for both events, which must be on one device, and returns the time between them.
  double seconds_since(const Event& start) const;

  Device device() const { return device_; }
  void* native_handle() const { return handle_.get(); }

 private:
  Event(const Stream& stream, bool is_timed);

  Device device_;
  bool is_timed_;
  std::shared_ptr<void> handle_;
};

/// Makes a stream current on this thread for the guard's lifetime.
class StreamGuard {
 public:
  explicit StreamGuard(const Stream& stream);
  ~StreamGuard();
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;

 private:
  Stream previous_;
};

}  // namespace tessera
