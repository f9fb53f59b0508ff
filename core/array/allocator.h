#pragma once

#include <cstddef>
#include <mutex>
#include <optional>
#include <set>

#include "core/dispatch/backend.h"
#include "core/memory.h"

namespace tessera::detail {

/// A range of one segment, which is one allocation from the device. A segment's blocks are linked in address order.
struct Block {
  void* stream = nullptr;
  bool small = false;
  size_t size = 0;
  std::byte* data = nullptr;
  size_t used = 0;  ///< 0 for a free block.
  Block* previous = nullptr;
  Block* next = nullptr;
};

/// Caches one device's memory. A freed block is reused only on the stream that it was allocated for, where work is
/// ordered, so reuse never waits. Thread-safe.
class Allocator {
 public:
  Allocator(MemorySource& source, Device device) : source_(source), device_(device) {}
  ~Allocator();
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;

  /// `bytes` is positive. Throws OutOfMemoryError if it cannot be had even after emptying the cache.
  Block* allocate(size_t bytes, void* stream);
  void free(Block* block);
  /// Whether the device and the limit allow this much more than is in use. It asks the device, and so is slow.
  bool has_room_for(size_t bytes);

  void empty_cache();
  /// Keeps the cached blocks at their addresses, but lets the device take their pages back.
  void discard_cache();
  void set_limit(std::optional<int64_t> bytes);
  MemoryStats stats() const;
  void reset_peaks();

 private:
  struct BestFitOrder {
    bool operator()(const Block* a, const Block* b) const;
  };

  Block* take_cached(const Block& wanted);
  Block* new_segment(Block wanted, size_t size);
  static void absorb_next(Block* block);
  void release_free_segments();

  MemorySource& source_;
  Device device_;
  mutable std::mutex mutex_;
  std::set<Block*, BestFitOrder> free_blocks_;
  std::optional<int64_t> limit_;
  MemoryStats stats_;
};

}  // namespace tessera::detail
