#pragma once

#include <set>
#include <string>

#include "autograd/serialize.h"
#include "core/errors/fail.h"

namespace tessera::detail {

/// Takes entries from a saved state, and refuses one that has too few or too many.
class StateReader {
 public:
  explicit StateReader(const StateDict& state) : state_(state) {}

  const Tensor& take(const std::string& key) {
    const auto found = state_.find(key);
    if (found == state_.end() || !found->second.defined()) fail<InputError>("load_state_dict: '{}' is missing", key);
    taken_.insert(key);
    return found->second;
  }

  const Tensor& take(const std::string& key, const Shape& shape) {
    const Tensor& value = take(key);
    if (value.shape() != shape)
      fail<InputError>("load_state_dict: '{}' has shape {}; it must be {}", key, value.shape(), shape);
    return value;
  }

  void require_all_taken() const {
    for (const auto& entry : state_) {
      if (!taken_.contains(entry.first)) fail<InputError>("load_state_dict: '{}' is unexpected", entry.first);
    }
  }

 private:
  const StateDict& state_;
  std::set<std::string> taken_;
};

}  // namespace tessera::detail
