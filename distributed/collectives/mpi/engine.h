#pragma once

#include <mpi.h>

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <span>

#include "distributed/collectives/communicator.h"
#include "distributed/health/link.h"

namespace tessera::detail::mpi {

/// Throws CommunicationError unless `status` is success.
void check(int status, const char* what);

/// Bytes to or from one process.
struct Parcel {
  int peer = 0;  ///< In the world.
  int tag = 0;
  bool is_send = false;
  const std::byte* source = nullptr;
  std::byte* target = nullptr;
  size_t bytes = 0;
  bool travels_empty = false;  ///< It is a message even if it has no bytes.
};

/// One call, as up to two rounds of messages.
struct Transfer {
  const Channel* channel = nullptr;
  Call call;
  std::vector<Parcel> first_round;
  std::function<void()> after_first_round;
  std::vector<Parcel> second_round;
  std::unique_ptr<std::byte[]> scratch;  // NOLINT(modernize-avoid-c-arrays): left uninitialised.
  std::vector<Array> arrays;
  Alarm* alarm = nullptr;

  // The engine's.
  std::vector<MPI_Request> requests;
  std::vector<int> expected_bytes;  ///< For each request; -1 for a send.
  bool is_in_second_round = false;
  bool is_done = false;
};

/// A job's use of MPI. It never makes a blocking call, so a rank can always be told of a failure. Transfers advance
/// whenever the rank waits for any of them, and on the monitor's thread, which polls this link.
class Engine final : public Link {
 public:
  /// `on_close` hears whether MPI can still be finalised.
  Engine(MPI_Comm communicator, int rank, int size, std::function<void(bool)> on_close);

  void send(int to, const std::string& bytes) override;
  std::vector<Message> receive(std::chrono::milliseconds patience) override;
  void close(bool is_intact) override;

  /// The first of `count` tags for a new group that holds `peer`. Two processes create their common groups in the same
  /// order, so they agree without a word, where a new MPI communicator would take a blocking call.
  int reserve_tags(int peer, int count);
  void start(const std::shared_ptr<Transfer>& transfer);
  /// Advances all transfers, and says whether this one is over.
  bool poll(const Transfer& transfer);

 private:
  /// A message of the link.
  struct Pending {
    int peer = 0;
    std::string bytes;
    MPI_Request request = MPI_REQUEST_NULL;

    bool is_done();
  };

  void post(Transfer& transfer, std::span<const Parcel> parcels);
  static bool round_is_over(Transfer& transfer);
  void advance();
  bool flush_outgoing();

  MPI_Comm communicator_;
  std::function<void(bool)> on_close_;
  std::vector<int> next_tags_;
  std::mutex mutex_;  ///< Around every MPI call.
  std::list<std::shared_ptr<Transfer>> active_;
  std::list<Pending> outgoing_;
  std::list<Pending> incoming_;
  bool is_closed_ = false;
};

std::shared_ptr<Communicator> open_group(std::shared_ptr<Engine> engine, Membership members);

}  // namespace tessera::detail::mpi
