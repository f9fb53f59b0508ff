#pragma once

#include <atomic>

namespace tessera::detail {

/// A flag that another process watches and clears, to tell whether this one hangs. It is null if none does.
inline constinit std::atomic<std::atomic<bool>*> heartbeat_flag = nullptr;

/// Shows that this process is at work. Every launch calls it, and so should long work that launches nothing.
inline void heartbeat() {
  if (std::atomic<bool>* flag = heartbeat_flag.load(std::memory_order_acquire)) {
    flag->store(true, std::memory_order_relaxed);
  }
}

}  // namespace tessera::detail
