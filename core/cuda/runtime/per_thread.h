#pragma once

#include <map>
#include <mutex>
#include <vector>

namespace tessera::detail::cuda {

/// The calling thread's own `State` for a device, default-constructed on first use.
///
/// States are never destroyed, because library handles cannot be once the process has begun to exit. A thread that
/// ends passes its states on to the next one that needs some, so short-lived threads leak nothing.
template <class State>
State& per_thread(int device) {
  using States = std::map<int, State>;
  struct Spares {
    std::mutex mutex;
    std::vector<States*> states;
  };
  static auto* const spares = new Spares;
  // A plain pointer, so that it can still be read by destructors that run after the lease's.
  thread_local States* held = nullptr;
  struct Lease {
    ~Lease() {
      const std::lock_guard lock(spares->mutex);
      spares->states.push_back(held);
      held = nullptr;
    }
  };

  if (held == nullptr) {
    const std::lock_guard lock(spares->mutex);
    if (spares->states.empty()) spares->states.push_back(new States);
    held = spares->states.back();
    spares->states.pop_back();
    thread_local const Lease lease;
  }
  return (*held)[device];
}

}  // namespace tessera::detail::cuda
