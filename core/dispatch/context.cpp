#include "core/dispatch/context.h"

#include <mutex>
#include <new>
#include <utility>

#include "core/array/allocator.h"
#include "core/dispatch/kernel_error.h"

namespace tessera::detail {
namespace {

thread_local Context* bound_context = nullptr;

/// Freeing pinned memory waits for the device, so the words of finished ranks are used again.
class ErrorWordPool {
 public:
  static ErrorWordPool& instance() {
    static ErrorWordPool& pool = *new ErrorWordPool;
    return pool;
  }

  ErrorWord* take(Device device) {
    const std::lock_guard lock(mutex_);
    const auto spare = spares_.find(device.type());
    if (spare == spares_.end()) {
      return new (backend_for(device).allocate_pinned(device.index(), sizeof(ErrorWord))) ErrorWord;
    }
    return new (spares_.extract(spare).mapped()) ErrorWord;
  }

  void give_back(DeviceType type, ErrorWord* word) {
    const std::lock_guard lock(mutex_);
    spares_.emplace(type, word);
  }

 private:
  std::mutex mutex_;
  std::multimap<DeviceType, ErrorWord*> spares_;
};

}  // namespace

/// What a rank and its workers share on each device that they have used.
class DeviceResources {
 public:
  struct Entry {
    std::shared_ptr<Allocator> allocator;
    std::shared_ptr<ErrorWord> errors;
  };

  const Entry& on(Device device) {
    const std::lock_guard lock(mutex_);
    Entry& entry = entries_[{device.type(), device.index()}];
    if (entry.errors == nullptr) {
      entry.allocator = std::make_shared<Allocator>(backend_for(device), device);
      entry.errors.reset(ErrorWordPool::instance().take(device),
                         [device](ErrorWord* word) { ErrorWordPool::instance().give_back(device.type(), word); });
    }
    return entry;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<DeviceType, int>, Entry> entries_;
};

Context::Context() { resources = std::make_shared<DeviceResources>(); }

const std::shared_ptr<Allocator>& Context::allocator(Device device) {
  return capture_allocator != nullptr && device.is_cuda() ? capture_allocator : resources->on(device).allocator;
}

ErrorWord* Context::error_word(Device device) { return resources->on(device).errors.get(); }

void Context::raise_kernel_error(Device device) { raise_if_reported(*error_word(device)); }

Context& context() {
  if (bound_context != nullptr) return *bound_context;
  thread_local Context own;
  return own;
}

ContextGuard::ContextGuard(Context& bound) : previous_(std::exchange(bound_context, &bound)) {}
ContextGuard::~ContextGuard() { bound_context = previous_; }

}  // namespace tessera::detail
