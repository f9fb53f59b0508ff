#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <vector>

// Runs the streams of all devices, as late and as far out of order as CUDA allows.
//
// A task is queued, then started, then done. It can start when it is first in its stream, the task before it is done,
// and so is all that it waits for. Nothing starts until the host waits, a queue is full, or the host has queued nothing
// for a while; a waiting thread runs tasks itself, and stops as soon as it has what it asked for. Of the tasks that can
// start, the one that was queued last usually goes first, which reverses any order that nobody asked for.
//
// One task runs at a time. A collective only starts that way, and is done when its peers have arrived.
namespace tessera::test::simulated {

/// Whether a task is done, and when.
struct Progress {
  bool is_done = false;
  double seconds = 0;
};
using Mark = std::shared_ptr<Progress>;

struct Task {
  std::string name;
  std::function<void()> run{};
  std::function<void(std::function<void()> finish)> start{};  ///< For a collective.
  std::vector<Mark> waits_for{};
  uint64_t number = 0;
  Mark mark{};
};

struct Queue {
  int device = 0;
  bool is_default = false;
  bool is_blocking = true;  ///< It takes turns with the default stream.
  std::deque<Task> tasks{};
  bool has_started = false;  ///< Its first task.
  Mark last{};
};

/// Every call needs `mutex` held, and those that take the lock release it while they wait.
class Scheduler {
 public:
  using Lock = std::unique_lock<std::mutex>;

  static Scheduler& instance();

  /// As on a GPU, the host waits while the queue is full.
  Mark submit(Lock& lock, const std::shared_ptr<Queue>& queue, Task task);
  void wait(Lock& lock, const std::vector<Mark>& marks);
  void wait_for_device(Lock& lock, int device);
  bool flip_coin() { return random_() % 2 == 0; }

  std::mutex mutex;

 private:
  using Clock = std::chrono::steady_clock;

  Scheduler();
  /// False if no task can start now.
  bool start_one(Lock& lock);
  void finish(const std::shared_ptr<Queue>& queue);
  void run_in_background();
  [[noreturn]] void report_deadlock() const;

  std::list<std::shared_ptr<Queue>> busy_;
  std::condition_variable changed_;
  std::condition_variable has_work_;
  std::mt19937_64 random_;
  uint64_t submitted_ = 0;
  int waiters_ = 0;
  bool is_running_ = false;
  bool is_exiting_ = false;
  double device_seconds_ = 0;
};

}  // namespace tessera::test::simulated
