#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

namespace tessera {

/// Removes a hook on request. Destroying the handle leaves the hook in place.
class HookHandle {
 public:
  HookHandle() = default;
  explicit HookHandle(std::function<void()> remove) : remove_(std::move(remove)) {}

  /// Removes the hook. This is safe to call twice, from inside the hook, or after the hook's owner is destroyed.
  void remove() const {
    if (remove_) remove_();
  }

 private:
  std::function<void()> remove_;
};

namespace detail {

/// Hooks in the order of registration. Copies share them.
template <class Hook>
class HookList {
 public:
  HookHandle add(Hook hook) {
    if (state_ == nullptr) state_ = std::make_shared<State>();
    const uint64_t id = state_->next_id++;
    state_->hooks.emplace(id, std::make_shared<Hook>(std::move(hook)));
    return HookHandle([weak = std::weak_ptr(state_), id] {
      if (const auto state = weak.lock()) state->hooks.erase(id);
    });
  }

  bool empty() const { return state_ == nullptr || state_->hooks.empty(); }

  /// Changes whenever a hook is added or removed.
  uint64_t revision() const { return state_ == nullptr ? 0 : 2 * state_->next_id - state_->hooks.size(); }

  /// A snapshot, so that a running hook may add or remove hooks.
  std::vector<std::shared_ptr<Hook>> current() const {
    std::vector<std::shared_ptr<Hook>> hooks;
    if (state_ == nullptr) return hooks;
    for (const auto& entry : state_->hooks) hooks.push_back(entry.second);
    return hooks;
  }

 private:
  struct State {
    std::map<uint64_t, std::shared_ptr<Hook>> hooks;
    uint64_t next_id = 0;
  };
  std::shared_ptr<State> state_;
};

}  // namespace detail
}  // namespace tessera
