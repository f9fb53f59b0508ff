#include <cstdlib>
#include <utility>

#include "core/array/storage.h"
#include "core/errors/fail.h"
#include "distributed/collectives/libraries.h"
#include "distributed/collectives/nccl/lane.h"

namespace tessera::detail::nccl {
namespace {

/// A rank's lanes. They open on first use and stay until the job ends, when no rank can be left waiting for one.
class Lanes {
 public:
  explicit Lanes(Monitor& monitor) : monitor_(monitor) {}

  std::shared_ptr<Lane> of(const Channel& channel, int place, const Membership& members) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<Lane>& lane = lanes_[&channel];
    if (lane == nullptr) lane = std::make_shared<Lane>(channel, place, members.device, monitor_, members.tracker);
    return lane;
  }

  void close() {
    const std::lock_guard lock(mutex_);
    for (const auto& [channel, lane] : lanes_) {
      if (lane != nullptr) lane->stop();
    }
    lanes_.clear();
  }

 private:
  Monitor& monitor_;
  std::mutex mutex_;
  std::map<const Channel*, std::shared_ptr<Lane>> lanes_;
};

/// Holds the arrays until the waiting stream is ordered after the lane's, so their memory needs no other guard.
class NcclRequest final : public Request {
 public:
  NcclRequest(std::shared_ptr<Lane> lane, std::shared_ptr<Lane::Step> step, const Launch& work)
      : lane_(std::move(lane)), step_(std::move(step)), arrays_(operands_of(work)) {}
  ~NcclRequest() override { lane_->abandon(*step_, std::move(arrays_)); }

  bool wait(Clock::time_point deadline) override {
    if (!lane_->await_launch(*step_, deadline) || !step_->done) return false;
    const Stream stream = Stream::current(step_->ready.device());
    stream.wait(*step_->done);
    for (const Array& array : std::exchange(arrays_, {})) {
      if (array.defined()) array.storage()->used_on(stream);
    }
    return true;
  }

 private:
  std::shared_ptr<Lane> lane_;
  std::shared_ptr<Lane::Step> step_;
  std::vector<Array> arrays_;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::shared_ptr<Lanes> lanes, Membership members)
      : Communicator(std::move(members)), lanes_(std::move(lanes)) {}

  std::unique_ptr<Request> post(const Call& call, const Ticket& ticket, const Launch& work) override {
    if (call.count == 0) return nullptr;
    const std::shared_ptr<Lane> lane = lanes_->of(*ticket.channel, place_in_channel(call), members());
    const auto step = std::make_shared<Lane::Step>(
        Lane::Step{.call = call, .ticket = ticket, .ready = Event::without_timing(work.stream)});
    lane->submit(step);
    return std::make_unique<NcclRequest>(lane, step, work);
  }

  std::shared_ptr<Communicator> open_subgroup(Membership members) override {
    return std::make_shared<NcclCommunicator>(lanes_, std::move(members));
  }

  void close() override { lanes_->close(); }

 private:
  std::shared_ptr<Lanes> lanes_;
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
    return std::make_shared<NcclCommunicator>(std::make_shared<Lanes>(monitor), std::move(members));
  }
};

}  // namespace
}  // namespace tessera::detail::nccl

tessera::detail::NcclLibrary* tessera_open_nccl() {
  static auto* const library = new tessera::detail::nccl::Library;
  return library;
}
