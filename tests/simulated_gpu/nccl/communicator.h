#pragma once

#include <nccl.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "tests/simulated_gpu/nccl/transport.h"

namespace tessera::test::simulated {

/// One rank's part in a collective, or in a group of sends and receives.
struct Call {
  /// Device memory that goes to, or comes from, a rank, which may be this one.
  struct Part {
    int peer;
    const void* data;
    size_t bytes;
  };
  /// Folds `other` into `sum`. Without one, no two received parts share their memory.
  using Reduce = std::function<void(std::vector<std::byte>& sum, const std::vector<std::byte>& other, bool is_last)>;

  std::string name;
  uint64_t signature = 0;  ///< Equal on all ranks. Not 0 for a collective, which waits for every rank.
  cudaStream_t stream = nullptr;
  std::vector<Part> sends{};
  std::vector<Part> receives{};
  Reduce reduce{};
};

/// A non-blocking NCCL communicator. As in NCCL, a call only returns "in progress", and reaches its stream later: here,
/// when `state` has been asked twice, and for the first call once its peers have made theirs. On the stream it holds
/// everything up until the peers have arrived. After a failure it stays there until `abort`.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  /// For the current device.
  Communicator(const std::string& id, int rank, int size);

  int rank() const { return rank_; }
  int size() const { return size_; }
  ncclResult_t post(Call call);
  ncclResult_t state();
  const char* last_error();
  void abort();

 private:
  void connect(const std::string& id);
  /// An empty parcel for each other rank that the call waits for.
  std::map<int, Parcel> parcels_for(const Call& call) const;
  void start(const Call& call, const std::function<void()>& finish);
  /// False, with the state set, if `job` throws.
  bool attempt(const std::function<void()>& job);
  void serve();

  int rank_;
  int size_;
  int device_ = 0;
  Transport transport_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  ncclResult_t failure_ = ncclSuccess;
  std::string last_error_;
  bool is_connecting_ = true;
  bool has_called_ = false;
  bool is_aborted_ = false;
  std::optional<Call> pending_;
  int polls_ = 0;
  std::thread thread_;
};

}  // namespace tessera::test::simulated
