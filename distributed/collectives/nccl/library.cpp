#include <cstdlib>
#include <utility>

#include "core/array/storage.h"
#include "core/errors/fail.h"
#include "distributed/collectives/libraries.h"
#include "distributed/collectives/nccl/connection.h"

namespace tessera::detail::nccl {
namespace {

/// A rank's connections. They open on first use and stay until the job ends, when no rank can be left waiting for one.
class Connections {
 public:
  explicit Connections(Monitor& monitor) : monitor_(monitor) {}

  std::shared_ptr<Connection> of(const Channel& channel, int place, const Membership& members) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<Connection>& connection = connections_[&channel];
    if (connection == nullptr)
      connection = std::make_shared<Connection>(channel, place, members.device, monitor_, members.tracker);
    return connection;
  }

  void close() {
    const std::lock_guard lock(mutex_);
    for (const auto& [channel, connection] : connections_) {
      if (connection != nullptr) connection->stop();
    }
    connections_.clear();
  }

 private:
  Monitor& monitor_;
  std::mutex mutex_;
  std::map<const Channel*, std::shared_ptr<Connection>> connections_;
};

/// Holds the arrays until the waiting stream is ordered after the connection's, so their memory needs no other guard.
class NcclRequest final : public Request {
 public:
  NcclRequest(std::shared_ptr<Connection> connection, std::shared_ptr<Connection::Step> step, const Launch& work)
      : connection_(std::move(connection)), step_(std::move(step)), arrays_(operands_of(work)) {}
  ~NcclRequest() override { connection_->abandon(*step_, std::move(arrays_)); }

  bool wait(Clock::time_point deadline) override {
    if (!connection_->await_launch(*step_, deadline) || !step_->done) return false;
    const Stream stream = Stream::current(step_->ready.device());
    stream.wait(*step_->done);
    for (const Array& array : std::exchange(arrays_, {})) {
      if (array.defined()) array.storage()->used_on(stream);
    }
    return true;
  }

 private:
  std::shared_ptr<Connection> connection_;
  std::shared_ptr<Connection::Step> step_;
  std::vector<Array> arrays_;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::shared_ptr<Connections> connections, Membership members)
      : Communicator(std::move(members)), connections_(std::move(connections)) {}

  std::unique_ptr<Request> post(const Call& call, const Ticket& ticket, const Launch& work) override {
    if (call.moves_nothing()) return nullptr;
    const std::shared_ptr<Connection> connection = connections_->of(*ticket.channel, place_in_channel(call), members());
    const auto step = std::make_shared<Connection::Step>(
        Connection::Step{.call = call, .ticket = ticket, .ready = Event::without_timing(work.stream)});
    connection->submit(step);
    return std::make_unique<NcclRequest>(connection, step, work);
  }

  std::shared_ptr<Communicator> open_subgroup(Membership members) override {
    return std::make_shared<NcclCommunicator>(connections_, std::move(members));
  }

  void close() override { connections_->close(); }

 private:
  std::shared_ptr<Connections> connections_;
};

class Library final : public NcclLibrary {
 public:
  std::string version() const override {
    int code = 0;
    ncclGetVersion(&code);
    return text("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
  }

  std::shared_ptr<Communicator> open_world(Monitor& monitor, Membership members) override {
    // It would give all communicators one id. Ranks hand each other their ids, and have no use for it.
    unsetenv("NCCL_COMM_ID");
    return std::make_shared<NcclCommunicator>(std::make_shared<Connections>(monitor), std::move(members));
  }
};

}  // namespace
}  // namespace tessera::detail::nccl

tessera::detail::NcclLibrary* tessera_open_nccl() {
  static auto* const library = new tessera::detail::nccl::Library;
  return library;
}
