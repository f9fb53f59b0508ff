#include "core/dispatch/host_backend.h"

#include <atomic>
#include <chrono>
#include <cstdint>

namespace tessera::detail {
namespace {

using Clock = std::chrono::steady_clock;

/// Runs nothing, and hands out addresses that are never touched so that the allocator can do its usual counting.
class MetaBackend final : public HostBackend {
 public:
  std::vector<std::pair<std::string, std::string>> describe() override { return {}; }
  void* allocate(int /*device*/, size_t bytes) override {
    return reinterpret_cast<void*>(next_address_.fetch_add(bytes));  // NOLINT(performance-no-int-to-ptr)
  }
  void free(int /*device*/, void* /*data*/) noexcept override {}
  bool supports(const Launch& /*work*/) override { return true; }
  void run(const Launch& /*work*/) override {}

 private:
  std::atomic<uintptr_t> next_address_ = uintptr_t{1} << 60U;
};

}  // namespace

void* HostBackend::allocate_pinned(int /*device*/, size_t bytes) { return new std::byte[bytes](); }
void HostBackend::free_pinned(int /*device*/, void* data) noexcept { delete[] static_cast<std::byte*>(data); }

void* HostBackend::create_stream(int /*device*/) { return new char; }
void HostBackend::destroy_stream(int /*device*/, void* stream) noexcept { delete static_cast<char*>(stream); }

void* HostBackend::record_event(int /*device*/, void* /*stream*/, bool /*is_timed*/) {
  return new Clock::time_point(Clock::now());
}
void HostBackend::destroy_event(int /*device*/, void* event) noexcept { delete static_cast<Clock::time_point*>(event); }

double HostBackend::seconds_between(int /*device*/, void* start, void* end) {
  return std::chrono::duration<double>(*static_cast<Clock::time_point*>(end) - *static_cast<Clock::time_point*>(start))
      .count();
}

Backend& meta_backend() {
  static Backend& backend = *new MetaBackend;
  return backend;
}

}  // namespace tessera::detail
