#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "core/dispatch/backend.h"

namespace tessera::detail::cuda {

/// Pinned buffers for copies to a device, which from ordinary memory could make the host wait. A buffer is reused once
/// the copy out of it is done; when none is free the pool grows, and it never shrinks.
class StagingPool {
 public:
  /// Larger copies go in pieces, so that filling one buffer overlaps with sending another.
  static constexpr size_t largest_buffer = size_t{4} << 20;
  static constexpr size_t smallest_buffer = size_t{4} << 10;

  /// Queues, on the stream, a copy of `bytes` from `staged` to `offset` in the target.
  using QueueCopy = std::function<void(size_t offset, const void* staged, size_t bytes)>;

  /// Memory and events come from `backend`.
  explicit StagingPool(Backend& backend) : backend_(backend) {}

  /// Never waits for the device, and `source` is free on return.
  void send(int device, void* stream, const void* source, size_t bytes, const QueueCopy& queue_copy);

 private:
  struct Busy {
    void* buffer;
    size_t capacity;
    void* copied;  ///< An event.
  };

  void* take(int device, size_t capacity);
  void reclaim();

  Backend& backend_;
  std::mutex mutex_;
  std::map<size_t, std::vector<void*>> free_by_capacity_;
  /// By device and stream, so that each queue finishes in order and only its front needs asking.
  std::map<std::pair<int, void*>, std::deque<Busy>> busy_;
};

}  // namespace tessera::detail::cuda
