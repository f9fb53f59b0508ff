#pragma once

#include <nccl.h>

#include <condition_variable>
#include <deque>
#include <thread>

#include "distributed/collectives/communicator.h"
#include "distributed/health/monitor.h"

namespace tessera::detail::nccl {

/// One NCCL communicator and its stream, for one channel. NCCL runs a communicator's calls in order, so each direction
/// between two ranks has its own: a send that waits for its receiver then holds up no other message.
///
/// Its thread connects, watches the work on the stream, and aborts the communicator when the job fails or ends.
class Connection {
 public:
  struct Step {
    Call call;
    Ticket ticket;
    std::vector<Array> arrays;    ///< Kept here only while no handle keeps them.
    Event ready;                  ///< On the caller's stream.
    std::optional<Event> done{};  ///< Set once it is on the connection's stream.
  };

  /// `place` is this rank's among the channel's.
  Connection(const Channel& channel, int place, Device device, Monitor& monitor, std::shared_ptr<CallTracker> tracker);
  ~Connection();
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  /// Connecting waits for the peers. A collective does so here, because all ranks must launch those of different
  /// communicators in one order; a message leaves it to the thread.
  void submit(const std::shared_ptr<Step>& step);
  /// False if the deadline passes or the alarm rings before the step is on the stream.
  bool await_launch(const Step& step, Clock::time_point deadline);
  /// Keeps the arrays of a step that nobody waits for until it is over.
  void abandon(Step& step, std::vector<Array> arrays);
  /// Makes the thread end. All connections are told before any is destroyed, as aborting one may wait for the others'
  /// kernels.
  void stop();

 private:
  void run();
  void connect();
  void serve();
  void launch(const std::shared_ptr<Step>& step);
  /// Makes a call on the non-blocking communicator, and waits until NCCL has taken it in.
  void complete(const char* what, const std::function<ncclResult_t()>& call);
  bool is_in_progress(const char* what, ncclResult_t result);

  const Channel& channel_;
  int place_;
  Stream stream_;
  Monitor& monitor_;
  std::shared_ptr<CallTracker> tracker_;

  std::mutex nccl_mutex_;  ///< Around every use of the communicator.
  ncclComm_t communicator_ = nullptr;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_connected_ = false;
  bool has_launched_ = false;
  bool is_idle_ = false;
  bool is_stopping_ = false;
  std::deque<std::shared_ptr<Step>> queued_;
  std::deque<std::shared_ptr<Step>> running_;
  std::thread thread_;
};

/// Hands a call to NCCL. Of a message's two ranks, the sender is 0.
ncclResult_t enqueue(const Call& call, int size, ncclComm_t communicator, cudaStream_t stream);

}  // namespace tessera::detail::nccl
