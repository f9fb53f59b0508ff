#pragma once

#include <map>
#include <memory>

#include "core/array/allocator.h"
#include "core/dispatch/context.h"

namespace tessera::detail::graphs {

/// Scratch memory for captured kernels, which use the same addresses in every replay. All captures that one stream
/// replays can share a pool. Its memory goes back to the rank's allocator, which counts it, only with the pool.
class ScratchPool final : private MemorySource {
 public:
  /// `stream` is the one that replays.
  explicit ScratchPool(const Stream& stream)
      : stream_(stream),
        capturing_(stream.device()),
        rank_(context().allocator(stream.device())),
        own_(std::make_shared<Allocator>(static_cast<MemorySource&>(*this), stream.device())) {}
  ScratchPool(const ScratchPool&) = delete;
  ScratchPool& operator=(const ScratchPool&) = delete;

  /// Backend::capture, with the kernels' scratch memory from here. The result must not outlive the pool.
  std::unique_ptr<Capture> capture(std::span<const Launch> launches) {
    const StreamGuard current(capturing_);
    const ScopedValue private_scratch(context().capture_allocator, own_);
    return backend_for(stream_.device()).capture(launches);
  }

  const Stream& stream() const { return stream_; }
  const std::shared_ptr<Allocator>& allocator() const { return own_; }

 private:
  // Throws where the device is full: returning null would have the allocator give back what captured kernels use.
  void* allocate(int /*device*/, size_t bytes) override {
    Block* block = rank_->allocate(bytes, stream_.native_handle());
    blocks_[block->data] = block;
    return block->data;
  }

  void free(int /*device*/, void* data) noexcept override { rank_->free(blocks_.extract(data).mapped()); }

  Stream stream_;
  /// A default stream cannot capture, and the allocator reuses a block only on the stream that it was taken for.
  Stream capturing_;
  std::shared_ptr<Allocator> rank_;
  std::map<void*, Block*> blocks_;
  std::shared_ptr<Allocator> own_;
};

}  // namespace tessera::detail::graphs
