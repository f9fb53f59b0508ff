#pragma once

#include <cstdint>
#include <optional>

#include "device.h"

namespace tessera {

/// What this rank's caching allocator holds on one device. Sizes are rounded up to 512 bytes.
struct MemoryStats {
  int64_t allocated_bytes = 0;  ///< In live tensors.
  int64_t peak_allocated_bytes = 0;
  int64_t reserved_bytes = 0;  ///< Taken from the device: live or cached.
  int64_t peak_reserved_bytes = 0;
  int64_t device_allocations = 0;  ///< Requests that the cache could not serve.
};

MemoryStats memory_stats(Device device);
void reset_peak_memory_stats(Device device);

/// Returns cached memory to the device.
void empty_cache(Device device);

/// Caps the reserved bytes; an allocation past the cap throws OutOfMemoryError. `std::nullopt` lifts it.
void set_memory_limit(Device device, std::optional<int64_t> bytes);

}  // namespace tessera
