#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <future>
#include <vector>

#include "core/settings.h"

namespace tessera::detail {

/// Calls `body` for each of [0, count) on this rank's number of threads, for host work that makes no tensors.
/// If calls throw, the caller gets the exception of the lowest index.
inline void in_parallel(int64_t count, const std::function<void(int64_t)>& body) {
  const int64_t threads = std::clamp<int64_t>(count, 1, get_num_threads());
  const auto run_share = [&](int64_t thread) {
    for (int64_t i = count * thread / threads; i < count * (thread + 1) / threads; ++i) body(i);
  };
  std::vector<std::future<void>> others;
  for (int64_t thread = 1; thread < threads; ++thread) {
    others.push_back(std::async(std::launch::async, run_share, thread));
  }
  run_share(0);
  for (std::future<void>& other : others) other.get();
}

}  // namespace tessera::detail
