#include "data/loading/prefetcher.h"

#include <utility>

#include "core/dispatch/context.h"

namespace tessera::detail {

Prefetcher::Prefetcher(Read read, int64_t first_step, int workers, int64_t depth)
    : read_(std::move(read)), depth_(depth), next_to_read_(first_step), next_to_take_(first_step) {
  RankState rank = context();
  rank.threads = 1;  // Otherwise each worker's kernels would start a team of threads beside the model's.
  for (int worker = 0; worker < workers; ++worker) {
    workers_.emplace_back([this, rank](const std::stop_token& stop) { work(stop, rank); });
  }
}

Prefetcher::~Prefetcher() {
  for (std::jthread& worker : workers_) worker.request_stop();
}

data::Batch Prefetcher::take() {
  std::unique_lock lock(mutex_);
  has_outcome_.wait(lock, [this] { return outcomes_.contains(next_to_take_); });
  Outcome outcome = std::move(outcomes_.extract(next_to_take_++).mapped());
  lock.unlock();
  has_room_.notify_one();
  if (outcome.error) std::rethrow_exception(outcome.error);
  return std::move(outcome.batch);
}

void Prefetcher::work(const std::stop_token& stop, const RankState& rank) {
  Context own(rank);
  const ContextGuard bound(own);
  std::unique_lock lock(mutex_);
  while (has_room_.wait(lock, stop, [this] { return next_to_read_ - next_to_take_ < depth_; }) &&
         !stop.stop_requested()) {
    const int64_t step = next_to_read_++;
    lock.unlock();
    Outcome outcome;
    try {
      outcome.batch = read_(step, stop);
    } catch (...) {
      outcome.error = std::current_exception();
    }
    lock.lock();
    outcomes_.emplace(step, std::move(outcome));
    has_outcome_.notify_one();
  }
}

}  // namespace tessera::detail
