#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "distributed/health/call_tracker.h"
#include "distributed/health/link.h"

// Failure detection across processes; call_tracker.h describes the states of a rank. Each process has a monitor thread,
// which keeps running while its rank computes or hangs. The monitors form a star around rank 0's, and each goes through
// three states:
//
//   reporting  It sends its rank's status to rank 0 as a heartbeat. Rank 0 sends empty heartbeats, and diagnoses.
//   decided    It has the verdict: a failure, or that all ranks have returned. It passes the verdict on, rings the
//              local alarm if that is a failure, and closes the link.
//   draining   After a failure it waits for its rank to end, and ends the process if that takes too long.
//
// Invariants:
// - A monitor decides once. While rank 0 can be reached, only rank 0 decides, so all processes report the same cause.
//   Another monitor decides only that rank 0 is lost.
// - No rank leaves `dist::run` before the verdict, so a connection that closes earlier means that a process has died.
// - Only the monitor's thread uses the link after the monitor has started.
namespace tessera::detail {

/// What monitors send each other.
struct ControlMessage {
  enum class Kind : uint8_t { heartbeat, verdict, value };

  Kind kind = Kind::heartbeat;
  RankStatus status{};
  std::optional<Failure> failure{};  ///< A verdict without one means that all ranks have returned.
  // These belong to a value.
  int to = 0;
  std::string key{};
  std::string bytes{};
};

class Monitor {
 public:
  /// Says how the process of a rank has ended, where that is known.
  using DescribeEnd = std::function<std::string(int rank)>;

  Monitor(std::shared_ptr<Link> link, std::shared_ptr<CallTracker> tracker, double timeout_seconds,
          DescribeEnd describe_end);
  /// The rank must have returned or rung its alarm.
  ~Monitor();
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;

  // Monitors also carry the values that set a job up, such as NCCL's ids. Any thread may call these two. A key is used
  // once for each receiver.
  void send_value(int to, const std::string& key, const std::string& bytes);
  /// Throws CommunicationError if the job fails first.
  std::string await_value(const std::string& key);

  /// Waits for the job's end and returns its failure, if any. The rank must have returned or rung its alarm.
  std::optional<Failure> await_verdict();

 private:
  void run();
  void reach_verdict();
  void deliver_values();
  void send_heartbeat();
  // These two return the verdict once there is one.
  std::optional<ControlMessage> handle(const Link::Message& received);
  std::optional<ControlMessage> decide();
  void adopt(const ControlMessage& verdict, bool tells_peers);
  /// Rank 0's peers are all the other ranks, and their only peer is rank 0.
  std::vector<int> peers() const;

  std::shared_ptr<Link> link_;
  std::shared_ptr<CallTracker> tracker_;
  double timeout_seconds_;
  DescribeEnd describe_end_;

  // Only the monitor's thread uses these.
  std::vector<RankStatus> statuses_;
  std::vector<Stopwatch> silences_;
  std::optional<Stopwatch> since_heartbeat_;
  bool has_reported_end_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<ControlMessage> outbox_;
  std::map<std::string, std::string> inbox_;
  bool rank_has_ended_ = false;
  std::optional<Failure> verdict_;
  std::thread thread_;
};

}  // namespace tessera::detail
