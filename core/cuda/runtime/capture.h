#pragma once

#include <functional>

#include "core/dispatch/backend.h"

namespace tessera::detail::cuda {

/// Backend::capture, as a CUDA graph. The launches' device is current.
std::unique_ptr<Capture> capture_graph(Backend& backend, std::span<const Launch> launches);

// Waiting for the whole device would spoil a capture on any thread.

/// Runs `action`, which must not throw, now or else when the last capture under way has ended.
void now_or_after_captures(std::function<void()> action) noexcept;
/// Waits until no capture is under way, and lets none begin until `action` has run.
void between_captures(const std::function<void()>& action);

}  // namespace tessera::detail::cuda
