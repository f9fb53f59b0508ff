#include "core/cuda/runtime/staging_pool.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <iterator>

namespace tessera::detail::cuda {

void StagingPool::send(int device, void* stream, const void* source, size_t bytes, const QueueCopy& queue_copy) {
  for (size_t offset = 0; offset < bytes; offset += largest_buffer) {
    const size_t piece = std::min(bytes - offset, largest_buffer);
    const size_t capacity = std::bit_ceil(std::max(piece, smallest_buffer));
    void* buffer = take(device, capacity);
    std::memcpy(buffer, static_cast<const std::byte*>(source) + offset, piece);
    queue_copy(offset, buffer, piece);
    void* copied = backend_.record_event(device, stream, /*is_timed=*/false);

    const std::lock_guard lock(mutex_);
    busy_[{device, stream}].push_back({buffer, capacity, copied});
  }
}

void* StagingPool::take(int device, size_t capacity) {
  const std::lock_guard lock(mutex_);
  std::vector<void*>& free = free_by_capacity_[capacity];
  if (free.empty()) reclaim();
  if (free.empty()) return backend_.allocate_pinned(device, capacity);
  void* buffer = free.back();
  free.pop_back();
  return buffer;
}

void StagingPool::reclaim() {
  for (auto entry = busy_.begin(); entry != busy_.end();) {
    auto& [owner, queue] = *entry;
    while (!queue.empty() && backend_.is_event_done(owner.first, queue.front().copied)) {
      const Busy done = queue.front();
      queue.pop_front();
      backend_.destroy_event(owner.first, done.copied);
      free_by_capacity_[done.capacity].push_back(done.buffer);
    }
    entry = queue.empty() ? busy_.erase(entry) : std::next(entry);
  }
}

}  // namespace tessera::detail::cuda
