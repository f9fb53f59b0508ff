#pragma once

#include <cstddef>
#include <optional>
#include <string>

// Device memory is host memory with a tag in the top bits of its address, on which an x86-64 processor faults. No
// address is given out twice, which makes every use after cudaFree visible.
namespace tessera::test::simulated {

/// Filled with NaN. Null when the device is full.
void* allocate_on(int device, size_t bytes);
void* allocate_pinned(size_t bytes);
/// For either kind. False unless `address` is the start of an allocation.
bool release(void* address);

bool is_device_address(const void* address);
bool is_pinned(const void* address);
/// The host's address for device or pinned memory, whoever owns it. Ends the process if the bytes are not all there.
std::byte* resolve_for_copy(const void* address, size_t bytes);

/// Marks this thread as running a device's work, for `resolve` and for the message about a fault.
class RunningOn {
 public:
  RunningOn(int device, const std::string& name);
  ~RunningOn();
  RunningOn(const RunningOn&) = delete;
  RunningOn& operator=(const RunningOn&) = delete;
};

}  // namespace tessera::test::simulated
