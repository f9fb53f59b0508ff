#pragma once

#include <map>
#include <memory>

#include "core/allocator.h"
#include "core/context.h"

namespace tessera::detail::graphs {

/// Scratch memory for captured kernels, which use the same addresses in every replay. They reuse it among themselves,
/// and it goes back to the rank's allocator, which counts it, only with the pool.
class ScratchPool final : private MemorySource {
 public:
  /// `stream` is the one that replays.
  explicit ScratchPool(const Stream& stream)
      : stream_(stream),
        rank_(context().allocator(stream.device())),
        own_(std::make_shared<Allocator>(static_cast<MemorySource&>(*this), stream.device())) {}
  ScratchPool(const ScratchPool&) = delete;
  ScratchPool& operator=(const ScratchPool&) = delete;

  /// Nothing from it may outlive the pool.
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
  std::shared_ptr<Allocator> rank_;
  std::map<void*, Block*> blocks_;
  std::shared_ptr<Allocator> own_;
};

}  // namespace tessera::detail::graphs
