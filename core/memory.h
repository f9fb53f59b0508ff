#pragma once

#include <cstdint>
#include <optional>

#include "device.h"

namespace tessera {

/// Statistics of this rank's caching allocator on one device. Sizes are rounded up to 512 bytes.
struct MemoryStats {
  int64_t allocated_bytes = 0;  ///< Memory in live tensors.
  int64_t peak_allocated_bytes = 0;
  int64_t reserved_bytes = 0;  ///< Memory taken from the device, whether live or cached.
  int64_t peak_reserved_bytes = 0;
  int64_t device_allocations = 0;  ///< Requests that the cache could not serve.
};

MemoryStats memory_stats(Device device);
void reset_peak_memory_stats(Device device);

/// Returns cached memory to the device. What lies between live tensors stays reserved, but a CPU gives up its pages.
void empty_cache(Device device);

/// Limits the reserved bytes. An allocation past the limit throws OutOfMemoryError. `std::nullopt` removes the limit.
void set_memory_limit(Device device, std::optional<int64_t> bytes);

}  // namespace tessera
