#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <stop_token>
#include <thread>
#include <vector>

#include "data/batch.h"

namespace tessera::detail {

struct RankState;

/// Reads the batches of consecutive steps on worker threads, and hands them out in order.
class Prefetcher {
 public:
  /// Once a stop is requested its result is discarded, so it may return early with anything.
  using Read = std::function<data::Batch(int64_t step, const std::stop_token& stop)>;

  /// The workers belong to the calling thread's rank. At most `depth` batches are read and not yet taken.
  Prefetcher(Read read, int64_t first_step, int workers, int64_t depth);
  ~Prefetcher();
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;

  /// Waits for the next batch, or throws what reading it threw.
  data::Batch take();

 private:
  struct Outcome {
    data::Batch batch;
    std::exception_ptr error;
  };

  void work(const std::stop_token& stop, const RankState& rank);

  Read read_;
  int64_t depth_;
  std::mutex mutex_;
  std::condition_variable_any has_room_;
  std::condition_variable has_outcome_;
  int64_t next_to_read_;
  int64_t next_to_take_;
  std::map<int64_t, Outcome> outcomes_;
  std::vector<std::jthread> workers_;  ///< Last, so that they are joined before anything they use is destroyed.
};

}  // namespace tessera::detail
