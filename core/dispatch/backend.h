#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/device.h"
#include "core/dispatch/launch.h"

namespace tessera::detail {

/// Where an allocator gets its memory.
class MemorySource {
 public:
  virtual ~MemorySource() = default;

  /// Aligned to 512 bytes; null when the device is full.
  virtual void* allocate(int device, size_t bytes) = 0;
  /// Waits for any work that may still use the memory.
  virtual void free(int device, void* data) noexcept = 0;
  /// Lets the device take back the pages of this part of an allocation until it is next written. Its values are lost.
  virtual void discard(int /*device*/, std::span<std::byte> /*unused*/) noexcept {}
};

/// Launches that a device has taken in whole, with their arrays' addresses, and can repeat for the price of one.
class Capture {
 public:
  virtual ~Capture() = default;
  virtual void replay(void* stream) = 0;
};

/// The function table of one type of device. There is one per process, called from any thread and never destroyed.
/// `device` is an index. Streams and events are opaque handles, and the null stream is the default one.
class Backend : public MemorySource {
 public:
  virtual int device_count() = 0;
  /// Labelled facts for `tessera info`: devices, library versions, and what any missing library costs.
  virtual std::vector<std::pair<std::string, std::string>> describe() = 0;

  /// Equal in two processes exactly when they mean the same device, whatever its index in each. Creates no context.
  virtual std::string device_uuid(int /*device*/) { return {}; }

  /// Zeroed, page-locked host memory that every device can use at the same address. Only `device` is touched.
  virtual void* allocate_pinned(int device, size_t bytes) = 0;
  /// Waits for the device's work, which may still use the memory.
  virtual void free_pinned(int device, void* data) noexcept = 0;

  virtual void* create_stream(int device) = 0;
  /// Waits for the stream first.
  virtual void destroy_stream(int device, void* stream) noexcept = 0;
  virtual void synchronize_stream(int device, void* stream) = 0;
  virtual void synchronize_device(int device) = 0;

  /// Creates an event and records it on the stream. Only timed ones can go to `seconds_between`.
  virtual void* record_event(int device, void* stream, bool is_timed) = 0;
  virtual void destroy_event(int device, void* event) noexcept = 0;
  virtual void wait_for_event(int device, void* stream, void* event) = 0;
  virtual bool is_event_done(int device, void* event) = 0;
  virtual void synchronize_event(int device, void* event) = 0;
  virtual double seconds_between(int device, void* start, void* end) = 0;

  /// Asked only about operations that are marked optional. The arrays may hold no memory.
  virtual bool supports(const Launch& work) = 0;
  /// Kernels may take scratch memory with `Array::empty`, but call each other directly, not through `launch`.
  virtual void run(const Launch& work) = 0;
  /// Runs nothing. The launches are for one device, have each run before, and include no transfer. The caller has made
  /// a graphs::ScratchPool current. Null where repeating them would be no cheaper than running them.
  virtual std::unique_ptr<Capture> capture(std::span<const Launch> /*launches*/) { return nullptr; }

  /// Ranges for the device's own profiling tools. They nest.
  virtual void begin_range(const char* /*name*/) {}
  virtual void end_range() {}
};

/// Loads the backend on first use. Throws, saying why, if the device does not exist.
Backend& backend_for(Device device);
/// Null if the backend cannot be loaded or has no device; `why_not` then says why.
Backend* find_backend(DeviceType type, std::string* why_not = nullptr);

Backend& cpu_backend();

/// What libtessera_cuda.so exports. Returns null, with the reason, where there is no usable GPU.
using OpenBackend = Backend* (*)(std::string * why_not);
inline constexpr const char* open_backend_symbol = "tessera_open_backend";

}  // namespace tessera::detail
