#include "distributed/launch/thread_job.h"

#include <algorithm>
#include <condition_variable>
#include <thread>

#include "core/settings.h"
#include "distributed/collectives/group_access.h"
#include "distributed/collectives/thread_communicator.h"
#include "distributed/launch/launcher.h"
#include "distributed/launch/rank_context.h"

namespace tessera::detail {
namespace {

constexpr std::chrono::milliseconds diagnosis_interval{20};

class ThreadJob {
 public:
  ThreadJob(const std::vector<Device>& devices, const std::function<void(dist::World&)>& function)
      : function_(function), size_(static_cast<int>(devices.size())) {
    for (const Device device : devices) {
      states_.push_back(state_for_rank(device, std::max(1, get_num_threads() / size_)));
      trackers_.push_back(std::make_shared<CallTracker>(alarm_));
    }
  }

  void run_rank(int rank) {
    Context own(states_[rank]);
    const ContextGuard guard(own);
    auto group = open_thread_group(hub_, Membership::of_world(rank, size_, default_device(), trackers_[rank]));
    dist::World world(GroupAccess::group(std::move(group)), dist::Backend::threads, rank, size_);
    function_(world);
    if (world.device().is_cuda()) synchronize(world.device());
    trackers_[rank]->note_return();
  }

  void run_all(double timeout_seconds) {
    std::vector<std::thread> threads;
    for (int rank = 0; rank < size_ && !alarm_->has_rung(); ++rank) {
      try {
        threads.emplace_back([this, rank] { run_and_report(rank); });
      } catch (...) {
        alarm_->ring(Failure::of_current_exception(rank));
      }
    }
    supervise(threads.size(), timeout_seconds);
    for (std::thread& thread : threads) thread.join();
    for (const auto& tracker : trackers_) tracker->note_return();
    if (const auto failure = alarm_->failure()) failure->raise();
  }

 private:
  void run_and_report(int rank) {
    try {
      run_rank(rank);
    } catch (...) {
      alarm_->ring(Failure::of_current_exception(rank));
    }
    const std::lock_guard lock(mutex_);
    ++ended_;
    rank_ended_.notify_one();
  }

  /// Diagnoses the ranks at intervals, and returns when `started` ranks have ended.
  void supervise(size_t started, double timeout_seconds) {
    Stopwatch since_healthy;
    std::unique_lock lock(mutex_);
    while (!rank_ended_.wait_for(lock, diagnosis_interval, [&] { return ended_ == started; })) {
      if (const auto failure = alarm_->failure()) {
        if (since_healthy.seconds() > grace_seconds(timeout_seconds)) end_process(*failure);
        continue;
      }
      since_healthy = Stopwatch();
      std::vector<RankStatus> statuses(size_);
      for (int rank = 0; rank < size_; ++rank) statuses[rank] = trackers_[rank]->status();
      if (const auto failure = diagnose(statuses, timeout_seconds)) alarm_->ring(*failure);
    }
  }

  const std::function<void(dist::World&)>& function_;
  int size_;
  std::shared_ptr<ThreadHub> hub_ =
      make_thread_hub(std::chrono::microseconds(count_from(current_environment, "TESSERA_INJECT_DELAYS").value_or(0)));
  std::shared_ptr<Alarm> alarm_ = alarm_of(hub_);
  std::vector<RankState> states_;
  std::vector<std::shared_ptr<CallTracker>> trackers_;
  std::mutex mutex_;
  std::condition_variable rank_ended_;
  size_t ended_ = 0;
};

}  // namespace

void run_on_threads(const std::vector<Device>& devices, const std::function<void(dist::World&)>& function,
                    const dist::RunOptions& options) {
  ThreadJob job(devices, function);
  if (devices.size() == 1) {
    job.run_rank(0);
  } else {
    job.run_all(options.timeout_seconds);
  }
}

}  // namespace tessera::detail
