#pragma once

#include <condition_variable>
#include <functional>
#include <thread>

#include "distributed/health/link.h"
#include "distributed/health/notice.h"

namespace tessera::detail {

/// A thread in each process of a job, which goes on while its rank computes or hangs. Every monitor sends its rank's
/// status to rank 0's, which judges them and gives all the same verdict. They also carry the letters that set a job up.
class Monitor {
 public:
  /// Says how the process of a rank has ended, where that is known.
  using DescribeEnd = std::function<std::string(int rank)>;

  Monitor(std::shared_ptr<Link> link, std::shared_ptr<CallTracker> tracker, double timeout_seconds,
          DescribeEnd describe_end);
  /// The rank has returned, or rung its alarm.
  ~Monitor();
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;

  // For any thread. A subject is used once for each receiver.
  void send_value(int to, const std::string& subject, const std::string& bytes);
  /// Throws CommunicationError if the job fails first.
  std::string await_value(const std::string& subject);

  /// Once the rank has returned or rung its alarm: waits for the job's end, and returns its failure, if any.
  std::optional<Failure> await_verdict();

 private:
  void run();
  void reach_verdict();
  void send_letters();
  void report();
  std::optional<Notice> take(const Link::Message& message);
  std::optional<Notice> judge();
  void adopt(const Notice& verdict, bool tells_peers);
  /// For rank 0, all the others; for them, rank 0.
  std::vector<int> peers() const;

  std::shared_ptr<Link> link_;
  std::shared_ptr<CallTracker> tracker_;
  double timeout_seconds_;
  DescribeEnd describe_end_;

  // The thread's own.
  std::vector<RankStatus> statuses_;
  std::vector<Stopwatch> silences_;
  std::optional<Stopwatch> since_report_;
  bool has_reported_end_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Notice> outbox_;
  std::map<std::string, std::string> inbox_;
  bool rank_has_ended_ = false;
  std::optional<Failure> verdict_;
  std::thread thread_;
};

}  // namespace tessera::detail
