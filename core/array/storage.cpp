#include "core/array/storage.h"

#include <algorithm>

#include "core/array/allocator.h"
#include "core/dispatch/context.h"
#include "core/graph/recording.h"

namespace tessera::detail {
namespace {

std::atomic<uint64_t> generations = 0;

}  // namespace

Storage::Storage(void* data, size_t bytes, Device device, std::shared_ptr<void> owner) : Storage(bytes, device) {
  borrow(data, std::move(owner));
}

uint64_t Storage::latest_generation() { return generations; }

Storage::~Storage() { release(); }

void Storage::acquire() {
  if (resident_) return;
  allocator_ = context().allocator(device_);
  allocation_stream_ = Stream::current(device_);
  if (bytes_ > 0) {
    block_ = allocator_->allocate(bytes_, allocation_stream_.native_handle());
    data_ = block_->data;
  }
  resident_ = true;
  generation_ = ++generations;
}

void Storage::borrow(void* data, std::shared_ptr<void> owner) {
  release();
  allocator_.reset();
  data_ = static_cast<std::byte*>(data);
  owner_ = std::move(owner);
  resident_ = true;
  generation_ = ++generations;
}

void Storage::borrow_instead(void* data, std::shared_ptr<void> owner) {
  data_ = static_cast<std::byte*>(data);
  owner_ = std::move(owner);
  bump_version();
}

void Storage::release() {
  if (block_ != nullptr) {
    try {
      // The block's next user runs on the allocation stream, so ordering that stream is enough, and the host never
      // waits.
      for (const Stream& stream : other_streams_) {
        const graphs::Pause not_part_of_a_step;
        allocation_stream_.wait(stream);
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a failed device fails its next launch too.
    }
    allocator_->free(block_);
  }
  other_streams_.clear();
  owner_.reset();
  block_ = nullptr;
  data_ = nullptr;
  resident_ = false;
  generation_ = 0;
}

void Storage::note_other_stream(const Stream& stream) {
  // Transfers are finished with host memory when they return.
  if (!device_.is_cuda() || !stream.device().is_cuda()) return;
  const std::lock_guard lock(other_streams_mutex_);
  if (std::find(other_streams_.begin(), other_streams_.end(), stream) == other_streams_.end()) {
    other_streams_.push_back(stream);
  }
}

}  // namespace tessera::detail
