#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "core/stream.h"

namespace tessera::detail {

class Allocator;
struct Block;

/// Bytes on a device, shared by all views of them. The memory can be released and acquired again under those views.
class Storage {
 public:
  /// Holds no memory until `acquire`.
  Storage(size_t bytes, Device device) : bytes_(bytes), device_(device) {}
  /// Borrows memory that `owner` keeps alive.
  Storage(void* data, size_t bytes, Device device, std::shared_ptr<void> owner);
  ~Storage();
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  size_t bytes() const { return bytes_; }
  Device device() const { return device_; }
  std::byte* data() const { return data_; }
  bool is_resident() const { return resident_; }

  /// Takes uninitialised memory for use on the current stream, unless some is held.
  void acquire();
  void release();
  /// Lets go of any memory, and borrows other memory that `owner` keeps alive.
  void borrow(void* data, std::shared_ptr<void> owner);
  /// Borrows other memory in place of what is borrowed now. It counts as a write, and keeps the generation.
  void borrow_instead(void* data, std::shared_ptr<void> owner);
  bool is_borrowed() const { return resident_ && allocator_ == nullptr; }

  /// Names the memory now held: later acquisitions, by any storage, have higher numbers. 0 while none is held.
  uint64_t generation() const { return generation_; }
  static uint64_t latest_generation();

  /// Counts the launches that wrote here, so that autograd can tell when a saved value has changed.
  uint64_t version() const { return version_.load(std::memory_order_relaxed); }
  void bump_version() { version_.fetch_add(1, std::memory_order_relaxed); }
  /// For a write that put back the values that the storage had at `version`.
  void restore_version(uint64_t version) { version_.store(version, std::memory_order_relaxed); }

  /// Notes that a user holds the address, and so may write here at any time without a launch.
  void expose() { is_exposed_.store(true, std::memory_order_relaxed); }
  /// Whether the values stay the same for as long as the version does.
  bool counts_all_writes() const { return !is_borrowed() && !is_exposed_.load(std::memory_order_relaxed); }

  /// While a supplier is set the values may not be here, and an operation calls `supply` before it uses them. ZeRO-3
  /// all-gathers weights this way when they are used outside their module. Returns the previous supplier.
  using Supplier = std::function<void()>;
  const Supplier* set_supplier(const Supplier* supplier) { return std::exchange(supplier_, supplier); }
  void supply() const {
    if (supplier_ != nullptr) (*supplier_)();
  }

  /// Notes a use, so that the memory is not reused before `stream` is done with it.
  void used_on(const Stream& stream) {
    if (stream != allocation_stream_) note_other_stream(stream);
  }

 private:
  void note_other_stream(const Stream& stream);

  size_t bytes_;
  Device device_;
  std::byte* data_ = nullptr;
  bool resident_ = false;
  std::atomic<bool> is_exposed_ = false;
  uint64_t generation_ = 0;
  std::atomic<uint64_t> version_ = 0;
  std::shared_ptr<Allocator> allocator_;
  Block* block_ = nullptr;
  const Supplier* supplier_ = nullptr;
  std::shared_ptr<void> owner_;
  Stream allocation_stream_;
  std::mutex other_streams_mutex_;
  std::vector<Stream> other_streams_;
};

}  // namespace tessera::detail
