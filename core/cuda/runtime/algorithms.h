#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/dispatch/fallbacks.h"
#include "core/errors/fail.h"

namespace tessera::detail::cuda {

/// Why a library will not do something; empty if it has done it.
using Refusal = std::optional<std::string>;

/// A library's algorithms for one problem, numbered from the most promising.
///
/// A library may refuse an algorithm that it suggested, either when it is prepared or only when it is run. The next one
/// then takes its place for good. Preparing can mean compiling, so it happens once, and only when an algorithm is
/// needed.
class Algorithms {
 public:
  using Attempt = std::function<Refusal(size_t algorithm)>;

  Algorithms(const char* library, size_t count, Attempt prepare = {})
      : library_(library), prepare_(std::move(prepare)), order_(count), states_(count, State::unprepared) {
    std::iota(order_.begin(), order_.end(), 0);
  }

  /// The first `count` that can be prepared, or as many as there are.
  std::vector<size_t> first(size_t count) {
    std::vector<size_t> found;
    for (size_t place = 0; place < order_.size() && found.size() < count; ++place) {
      if (is_ready(order_[place])) found.push_back(order_[place]);
    }
    return found;
  }

  /// Moves one to the front.
  void prefer(size_t algorithm) {
    const auto place = std::ranges::find(order_, algorithm);
    std::rotate(order_.begin(), place, place + 1);
  }

  /// False if all refuse. `execute` must leave the outputs that are added to as they were when it refuses.
  template <class Execute>
  bool run(const Launch& work, const Execute& execute) {
    for (const size_t algorithm : order_) {
      if (!is_ready(algorithm)) continue;
      if (accepts(algorithm, execute(algorithm))) return true;
      note_detour(work, text("{} refused to run an algorithm that it had suggested ({}); the next one is tried",
                             library_, last_refusal_));
    }
    return false;
  }

  const std::string& last_refusal() const { return last_refusal_; }

 private:
  enum class State : uint8_t { unprepared, ready, refused };

  bool is_ready(size_t algorithm) {
    if (states_[algorithm] == State::unprepared) accepts(algorithm, prepare_ ? prepare_(algorithm) : Refusal());
    return states_[algorithm] == State::ready;
  }

  bool accepts(size_t algorithm, const Refusal& refusal) {
    states_[algorithm] = refusal ? State::refused : State::ready;
    if (refusal) last_refusal_ = *refusal;
    return !refusal;
  }

  const char* library_;
  Attempt prepare_;
  std::vector<size_t> order_;
  std::vector<State> states_;
  std::string last_refusal_;
};

}  // namespace tessera::detail::cuda
