#include "tests/simulated_gpu/cudart/scheduler.h"

#include <fmt/core.h>
#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "tests/simulated_gpu/cudart/memory.h"
#include "tests/simulated_gpu/simulator.h"

namespace tessera::test::simulated {
namespace {

constexpr size_t queue_limit = 1024;
constexpr std::chrono::milliseconds quiet_time{2};

bool are_done(const std::vector<Mark>& marks) {
  return std::ranges::all_of(marks, [](const Mark& mark) { return mark == nullptr || mark->is_done; });
}

}  // namespace

Scheduler& Scheduler::instance() {
  static auto& scheduler = *new Scheduler;
  return scheduler;
}

Scheduler::Scheduler() : random_(settings().seed) {
  std::thread([this] { run_in_background(); }).detach();
  // A kernel must not run while the libraries that it calls are being torn down.
  std::atexit([] {
    Lock lock(instance().mutex);
    instance().is_exiting_ = true;
    instance().changed_.wait(lock, [] { return !instance().is_running_; });
  });
}

Mark Scheduler::submit(Lock& lock, const std::shared_ptr<Queue>& queue, Task task) {
  if (queue->tasks.size() >= queue_limit) wait(lock, {queue->tasks[queue_limit / 2].mark});
  for (const auto& other : busy_) {
    if (other->device == queue->device && other->is_blocking && queue->is_blocking &&
        other->is_default != queue->is_default) {
      task.waits_for.push_back(other->last);
    }
  }
  if (busy_.empty()) has_work_.notify_one();
  changed_.notify_all();
  if (queue->tasks.empty()) busy_.push_back(queue);
  task.number = ++submitted_;
  task.mark = queue->last = std::make_shared<Progress>();
  queue->tasks.push_back(std::move(task));
  return queue->last;
}

void Scheduler::wait(Lock& lock, const std::vector<Mark>& marks) {
  ++waiters_;
  while (!are_done(marks)) {
    if (start_one(lock)) continue;
    const auto patience = std::chrono::seconds(settings().deadlock_seconds);
    if (changed_.wait_for(lock, patience) == std::cv_status::timeout && !is_running_) report_deadlock();
  }
  if (--waiters_ == 0 && !busy_.empty()) has_work_.notify_one();
}

void Scheduler::wait_for_device(Lock& lock, int device) {
  std::vector<Mark> marks;
  for (const auto& queue : busy_) {
    if (queue->device == device) marks.push_back(queue->last);
  }
  wait(lock, marks);
}

bool Scheduler::start_one(Lock& lock) {
  if (is_running_) return false;
  std::vector<std::shared_ptr<Queue>> ready;
  for (const auto& queue : busy_) {
    if (!queue->has_started && are_done(queue->tasks.front().waits_for)) ready.push_back(queue);
  }
  if (ready.empty()) return false;
  const std::shared_ptr<Queue> queue =
      random_() % 8 == 0 ? ready[random_() % ready.size()]
                         : std::ranges::max(ready, {}, [](const auto& each) { return each->tasks.front().number; });

  // A collective may be over, and gone from its queue, before its `start` returns.
  Task task{queue->tasks.front().name, std::move(queue->tasks.front().run), std::move(queue->tasks.front().start)};
  const bool is_collective = task.start != nullptr;
  queue->has_started = is_running_ = true;
  lock.unlock();
  const Clock::time_point began = Clock::now();
  {
    const RunningOn running(queue->device, task.name);
    if (task.run) task.run();
    if (is_collective) {
      task.start([this, queue] {
        const Lock relocked(mutex);
        finish(queue);
      });
    }
  }
  task = {};
  lock.lock();
  device_seconds_ += std::chrono::duration<double>(Clock::now() - began).count();
  is_running_ = false;
  is_collective ? changed_.notify_all() : finish(queue);
  return true;
}

void Scheduler::finish(const std::shared_ptr<Queue>& queue) {
  *queue->tasks.front().mark = {true, device_seconds_};
  queue->tasks.pop_front();
  queue->has_started = false;
  if (queue->tasks.empty()) busy_.remove(queue);
  changed_.notify_all();
}

// A GPU works on while its host does something else, such as waiting for another rank.
void Scheduler::run_in_background() {
  sigset_t outside;
  sigfillset(&outside);
  for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&outside, fault);
  pthread_sigmask(SIG_BLOCK, &outside, nullptr);

  Lock lock(mutex);
  while (!is_exiting_) {
    has_work_.wait(lock, [this] { return !busy_.empty() && waiters_ == 0; });
    const uint64_t seen = submitted_;
    lock.unlock();
    std::this_thread::sleep_for(quiet_time);
    lock.lock();
    // A host that waits runs the tasks itself.
    while (!is_exiting_ && submitted_ == seen && waiters_ == 0 && start_one(lock)) {
    }
  }
}

void Scheduler::report_deadlock() const {
  std::string stuck;
  for (const auto& queue : busy_) {
    if (queue->has_started) stuck += fmt::format(" {} on device {};", queue->tasks.front().name, queue->device);
  }
  fatal(fmt::format("deadlock: the host has waited {} s for a device that waits for other ranks in:{}",
                    settings().deadlock_seconds, stuck));
}

}  // namespace tessera::test::simulated
