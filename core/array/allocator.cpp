#include "core/array/allocator.h"

#include <algorithm>
#include <tuple>

#include "core/dispatch/context.h"
#include "core/errors/fail.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace tessera {
namespace detail {
namespace {

constexpr size_t mebibyte = size_t{1} << 20U;
constexpr size_t alignment = 512;
// Small blocks get segments of their own, so that a long-lived scalar cannot pin a large segment.
constexpr size_t largest_small_block = mebibyte;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

size_t segment_size(size_t bytes) {
  if (bytes <= largest_small_block) return 2 * mebibyte;
  return bytes < 10 * mebibyte ? 20 * mebibyte : round_up(bytes, 2 * mebibyte);
}

std::string readable(int64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / mebibyte;
  return mebibytes < 1024 ? text("{:.2f} MiB", mebibytes) : text("{:.2f} GiB", mebibytes / 1024);
}

/// Lets AddressSanitizer see the bounds of tensors inside cached segments.
void expose_only([[maybe_unused]] Device device, [[maybe_unused]] const Block& block, [[maybe_unused]] size_t bytes) {
#ifdef __SANITIZE_ADDRESS__
  if (!device.is_cpu()) return;
  ASAN_POISON_MEMORY_REGION(block.data, block.size);
  ASAN_UNPOISON_MEMORY_REGION(block.data, bytes);
#endif
}

}  // namespace

bool Allocator::BestFitOrder::operator()(const Block* a, const Block* b) const {
  return std::tie(a->stream, a->small, a->size, a->data) < std::tie(b->stream, b->small, b->size, b->data);
}

Allocator::~Allocator() { release_free_segments(); }

Block* Allocator::allocate(size_t bytes, void* stream) {
  const size_t size = round_up(bytes, alignment);
  const Block wanted{.stream = stream, .small = size <= largest_small_block, .size = size};
  const std::lock_guard lock(mutex_);

  Block* block = take_cached(wanted);
  if (block == nullptr) block = new_segment(wanted, segment_size(size));
  if (block == nullptr) {
    release_free_segments();
    block = new_segment(wanted, size);
  }
  if (block == nullptr) {
    fail<OutOfMemoryError>(
        "allocate: out of memory on {}: {} was requested with {} in tensors and {} reserved{}; use a smaller "
        "batch, micro-batch or model",
        device_, readable(static_cast<int64_t>(bytes)), readable(stats_.allocated_bytes),
        readable(stats_.reserved_bytes), limit_ ? " under a limit of " + readable(*limit_) : "");
  }

  if (block->size - size >= (block->small ? alignment : largest_small_block)) {
    auto* rest = new Block{stream, block->small, block->size - size, block->data + size, 0, block, block->next};
    if (block->next != nullptr) block->next->previous = rest;
    block->next = rest;
    block->size = size;
    free_blocks_.insert(rest);
  }
  block->used = size;
  expose_only(device_, *block, bytes);
  stats_.allocated_bytes += static_cast<int64_t>(size);
  stats_.peak_allocated_bytes = std::max(stats_.peak_allocated_bytes, stats_.allocated_bytes);
  return block;
}

void Allocator::free(Block* block) {
  const std::lock_guard lock(mutex_);
  stats_.allocated_bytes -= static_cast<int64_t>(block->used);
  block->used = 0;
  expose_only(device_, *block, 0);
  if (block->next != nullptr && block->next->used == 0) {
    free_blocks_.erase(block->next);
    absorb_next(block);
  }
  if (block->previous != nullptr && block->previous->used == 0) {
    block = block->previous;
    free_blocks_.erase(block);
    absorb_next(block);
  }
  free_blocks_.insert(block);
}

bool Allocator::has_room_for(size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (limit_ && static_cast<int64_t>(bytes) > *limit_ - stats_.allocated_bytes) return false;
  // The trial bypasses the cache, so it leaves no trace in the statistics.
  void* trial = source_.allocate(device_.index(), round_up(bytes, alignment));
  if (trial != nullptr) source_.free(device_.index(), trial);
  return trial != nullptr;
}

Block* Allocator::take_cached(const Block& wanted) {
  Block key = wanted;
  const auto found = free_blocks_.lower_bound(&key);
  if (found == free_blocks_.end() || (*found)->stream != wanted.stream || (*found)->small != wanted.small) {
    return nullptr;
  }
  return free_blocks_.extract(found).value();
}

Block* Allocator::new_segment(Block wanted, size_t size) {
  if (limit_ && static_cast<int64_t>(size) > *limit_ - stats_.reserved_bytes) return nullptr;
  wanted.data = static_cast<std::byte*>(source_.allocate(device_.index(), size));
  if (wanted.data == nullptr) return nullptr;
  wanted.size = size;
  expose_only(device_, wanted, 0);
  ++stats_.device_allocations;
  stats_.reserved_bytes += static_cast<int64_t>(size);
  stats_.peak_reserved_bytes = std::max(stats_.peak_reserved_bytes, stats_.reserved_bytes);
  return new Block(wanted);
}

void Allocator::absorb_next(Block* block) {
  const Block* next = block->next;
  block->size += next->size;
  block->next = next->next;
  if (block->next != nullptr) block->next->previous = block;
  delete next;
}

void Allocator::release_free_segments() {
  std::erase_if(free_blocks_, [this](const Block* block) {
    if (block->previous != nullptr || block->next != nullptr) return false;
    expose_only(device_, *block, block->size);
    source_.free(device_.index(), block->data);
    stats_.reserved_bytes -= static_cast<int64_t>(block->size);
    delete block;
    return true;
  });
}

void Allocator::empty_cache() {
  {
    const std::lock_guard lock(mutex_);
    release_free_segments();
  }
  discard_cache();
}

void Allocator::discard_cache() {
  const std::lock_guard lock(mutex_);
  for (const Block* block : free_blocks_) source_.discard(device_.index(), {block->data, block->size});
}

void Allocator::set_limit(std::optional<int64_t> bytes) {
  const std::lock_guard lock(mutex_);
  limit_ = bytes;
  release_free_segments();
}

MemoryStats Allocator::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

void Allocator::reset_peaks() {
  const std::lock_guard lock(mutex_);
  stats_.peak_allocated_bytes = stats_.allocated_bytes;
  stats_.peak_reserved_bytes = stats_.reserved_bytes;
}

}  // namespace detail

MemoryStats memory_stats(Device device) { return detail::context().allocator(device)->stats(); }
void reset_peak_memory_stats(Device device) { detail::context().allocator(device)->reset_peaks(); }
void empty_cache(Device device) { detail::context().allocator(device)->empty_cache(); }

void set_memory_limit(Device device, std::optional<int64_t> bytes) {
  if (bytes && *bytes < 0) detail::fail("set_memory_limit: the limit is {} bytes; it cannot be negative", *bytes);
  detail::context().allocator(device)->set_limit(bytes);
}

}  // namespace tessera
