#pragma once

#include <memory>

#include "device.h"

namespace tessera {

class Event;

/// A queue of work on a device; copies name the same queue. Work on the CPU runs at once, so its streams never wait.
/// A tensor may be used on any stream: its memory is reused only after every stream that used it has moved on.
class Stream {
 public:
  /// The CPU's default stream.
  Stream() = default;
  /// A new stream.
  explicit Stream(Device device);

  static Stream default_for(Device device);
  /// The caller's own `cudaStream_t`, which must outlive every tensor that is made or used on it, a model's weights
  /// included: keep a few for the life of the program. `cudaStreamPerThread` is refused, as it names many streams.
  static Stream from_native(Device device, void* handle);
  /// The stream that this thread's operations on the device go to.
  static Stream current(Device device);

  Device device() const { return device_; }
  /// The `cudaStream_t` on a GPU; null for a default stream.
  void* native_handle() const { return handle_.get(); }

  /// Makes later work on this stream wait. The host does not.
  void wait(const Event& event) const;
  void wait(const Stream& other) const;
  /// Makes the host wait, and raises any error that a kernel reported.
  void synchronize() const;

  friend bool operator==(const Stream&, const Stream&) = default;

 private:
  Device device_;
  std::shared_ptr<void> handle_;
};

/// The point that a stream's queue had reached when the event was made.
class Event {
 public:
  explicit Event(const Stream& stream) : Event(stream, true) {}
  /// An event that only orders work. A GPU records it faster, and `seconds_since` refuses it.
  static Event without_timing(const Stream& stream) { return {stream, false}; }

  bool is_done() const;
  void synchronize() const;
  /// Waits for both events, which must be on one device.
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
