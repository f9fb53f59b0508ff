#include "distributed/collectives/nccl/connection.h"

#include <cstring>
#include <utility>

#include "core/errors/fail.h"

namespace tessera::detail::nccl {
namespace {

constexpr std::chrono::milliseconds watching_interval{10};
constexpr std::chrono::microseconds connecting_interval{100};
/// NCCL launches every call from a thread of its own, in less time than the shortest sleep. Only connecting, which
/// waits for other ranks, outlasts this many polls.
constexpr int polls_before_sleeping = 2000;
constexpr double seconds_to_hear_cause = 2;

}  // namespace

Connection::Connection(const Channel& channel, int place, Device device, Monitor& monitor,
                       std::shared_ptr<CallTracker> tracker)
    : channel_(channel),
      place_(place),
      stream_(device),
      monitor_(monitor),
      tracker_(std::move(tracker)),
      thread_([this] { run(); }) {}

Connection::~Connection() {
  stop();
  thread_.join();
}

void Connection::stop() {
  const std::lock_guard lock(mutex_);
  is_stopping_ = true;
  changed_.notify_all();
}

bool Connection::is_in_progress(const char* what, ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return result == ncclInProgress;
  // A rank that fails aborts its communicators, which NCCL may report here before the monitor brings the cause.
  for (const Stopwatch waited; result == ncclRemoteError && waited.seconds() < seconds_to_hear_cause;) {
    tracker_->alarm().check();
    std::this_thread::sleep_for(watching_interval);
  }
  fail<dist::CommunicationError>("{} among {}: NCCL reports {}: {}; NCCL_DEBUG=WARN shows more", what,
                                 name_ranks(channel_.ranks), ncclGetErrorString(result),
                                 ncclGetLastError(communicator_));
}

void Connection::complete(const char* what, const std::function<ncclResult_t()>& call) {
  const std::lock_guard lock(nccl_mutex_);
  // The thread aborts only under this lock, and after the alarm.
  tracker_->alarm().check();
  ncclResult_t state = call();
  for (int polls = 0; is_in_progress(what, state); ++polls) {
    tracker_->alarm().check();
    polls < polls_before_sleeping ? std::this_thread::yield() : std::this_thread::sleep_for(connecting_interval);
    is_in_progress(what, ncclCommGetAsyncError(communicator_, &state));
  }
}

void Connection::connect() {
  if (const cudaError_t status = cudaSetDevice(stream_.device().index()); status != cudaSuccess) {
    fail("cudaSetDevice: {}", cudaGetErrorString(status));
  }
  ncclUniqueId id{};
  if (place_ == 0) {
    complete("ncclGetUniqueId", [&] { return ncclGetUniqueId(&id); });
    for (size_t other = 1; other < channel_.ranks.size(); ++other) {
      monitor_.send_value(channel_.ranks[other], channel_.name, {id.internal, sizeof(id)});
    }
  } else {
    std::memcpy(id.internal, monitor_.await_value(channel_.name).data(), sizeof(id));
  }
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  complete("ncclCommInitRankConfig", [&] {
    return ncclCommInitRankConfig(&communicator_, static_cast<int>(channel_.ranks.size()), id, place_, &config);
  });
}

void Connection::launch(const std::shared_ptr<Step>& step) {
  stream_.wait(step->ready);
  complete(step->call.name.c_str(), [&] {
    return enqueue(step->call, static_cast<int>(channel_.ranks.size()), communicator_,
                   static_cast<cudaStream_t>(stream_.native_handle()));
  });
  const Event done = Event::without_timing(stream_);
  const std::lock_guard lock(mutex_);
  step->done = done;
  running_.push_back(step);
  if (!queued_.empty() && queued_.front() == step) queued_.pop_front();
  has_launched_ = true;
  if (std::exchange(is_idle_, false) || step->call.is_message()) changed_.notify_all();
}

void Connection::submit(const std::shared_ptr<Step>& step) {
  std::unique_lock lock(mutex_);
  if (step->call.is_message() && (!has_launched_ || !queued_.empty())) {
    queued_.push_back(step);
    changed_.notify_all();
    return;
  }
  const CallTracker::Waiting waiting(*tracker_, step->ticket, step->call);
  while (!changed_.wait_for(lock, watching_interval, [&] { return is_connected_; })) tracker_->alarm().check();
  lock.unlock();
  launch(step);
}

bool Connection::await_launch(const Step& step, Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  while (!step.done && !tracker_->alarm().has_rung() && Clock::now() < deadline) {
    changed_.wait_for(lock, watching_interval);
  }
  return step.done && !tracker_->alarm().has_rung();
}

void Connection::abandon(Step& step, std::vector<Array> arrays) {
  const std::lock_guard lock(mutex_);
  step.arrays = std::move(arrays);
}

void Connection::serve() {
  // The host does not wait for a GPU's collectives, so the oldest unfinished one is what this rank waits in.
  std::optional<CallTracker::Waiting> waiting;
  std::unique_lock lock(mutex_);
  is_connected_ = true;
  changed_.notify_all();
  while (!is_stopping_) {
    for (; !running_.empty() && running_.front()->done->is_done(); running_.pop_front()) waiting.reset();
    if (!waiting && !running_.empty()) waiting.emplace(*tracker_, running_.front()->ticket, running_.front()->call);
    const std::shared_ptr<Step> next = queued_.empty() ? nullptr : queued_.front();
    const bool is_busy = !running_.empty();
    lock.unlock();
    tracker_->alarm().check();
    if (next != nullptr) {
      launch(next);
    } else if (is_busy) {
      // An idle connection is not asked: at the end of a job, its peers may have gone already.
      complete("communication", [] { return ncclInProgress; });
    }
    lock.lock();
    const auto is_called = [&] { return is_stopping_ || !queued_.empty(); };
    // A job can have hundreds of connections, so one with nothing to watch sleeps until the next launch.
    is_idle_ = running_.empty();
    if (is_idle_) changed_.wait(lock, [&] { return is_called() || !is_idle_; });
    changed_.wait_for(lock, watching_interval, is_called);
  }
}

void Connection::run() {
  try {
    connect();
    serve();
  } catch (...) {
    tracker_->alarm().ring(Failure::of_current_exception(channel_.ranks[place_]));
  }
  // Also at a good end: every rank's device is idle by then, and unlike ncclCommDestroy this waits for no peer.
  const std::lock_guard lock(nccl_mutex_);
  if (communicator_ != nullptr) ncclCommAbort(std::exchange(communicator_, nullptr));
}

}  // namespace tessera::detail::nccl
