#pragma once

#include "core/dispatch/backend.h"

namespace tessera::detail {

/// Streams and events for a device whose work is over when `run` returns.
class HostBackend : public Backend {
 public:
  int device_count() override { return 1; }
  void* allocate_pinned(int device, size_t bytes) override;
  void free_pinned(int device, void* data) noexcept override;

  void* create_stream(int device) override;
  void destroy_stream(int device, void* stream) noexcept override;
  void synchronize_stream(int /*device*/, void* /*stream*/) override {}
  void synchronize_device(int /*device*/) override {}

  void* record_event(int device, void* stream, bool is_timed) override;
  void destroy_event(int device, void* event) noexcept override;
  void wait_for_event(int /*device*/, void* /*stream*/, void* /*event*/) override {}
  bool is_event_done(int /*device*/, void* /*event*/) override { return true; }
  void synchronize_event(int /*device*/, void* /*event*/) override {}
  double seconds_between(int device, void* start, void* end) override;
};

Backend& meta_backend();

}  // namespace tessera::detail
