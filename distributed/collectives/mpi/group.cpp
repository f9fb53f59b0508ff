#include <algorithm>
#include <cstring>
#include <thread>

#include "distributed/collectives/combine.h"
#include "distributed/collectives/mpi/engine.h"

// Collectives are direct exchanges of slices, which send as few bytes as rings do. MPI's own have no 16-bit types, fix
// no order of summation and count in 32 bits; these give the very bits that ranks on threads get.
namespace tessera::detail::mpi {
namespace {

enum Tag : uint8_t { first_round_tag, second_round_tag, message_tag, tag_count };

/// A wait first only yields, as most are short, and then sleeps, as ranks may share cores.
constexpr std::chrono::microseconds yielding_time{200};
constexpr std::chrono::microseconds longest_sleep{1000};

class MpiRequest final : public Request {
 public:
  MpiRequest(std::shared_ptr<Engine> engine, std::shared_ptr<Transfer> transfer)
      : engine_(std::move(engine)), transfer_(std::move(transfer)) {}

  bool wait(Clock::time_point deadline) override {
    const Clock::time_point start = Clock::now();
    while (!engine_->poll(*transfer_)) {
      const Clock::time_point now = Clock::now();
      if (transfer_->alarm->has_rung() || now > deadline) return false;
      if (now - start < yielding_time) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::min<Clock::duration>((now - start) / 16, longest_sleep));
      }
    }
    return true;
  }

 private:
  std::shared_ptr<Engine> engine_;
  std::shared_ptr<Transfer> transfer_;
};

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(std::shared_ptr<Engine> engine, Membership membership)
      : Communicator(std::move(membership)), engine_(std::move(engine)) {
    for (const int peer : members().ranks) tags_.push_back(engine_->reserve_tags(peer, tag_count));
    for (int step = 1; step < size(); ++step) others_.push_back((rank() + step) % size());
  }

  Device buffer_device() const override { return Device::cpu(); }

  std::shared_ptr<Communicator> open_subgroup(Membership members) override {
    return open_group(engine_, std::move(members));
  }

  std::unique_ptr<Request> post(const Call& call, const Ticket& ticket, const Launch& work) override {
    if (call.moves_nothing()) return nullptr;
    const auto transfer = std::make_shared<Transfer>(
        Transfer{.channel = ticket.channel, .call = call, .arrays = operands_of(work), .alarm = &tracker().alarm()});
    switch (call.kind) {
      case CollectiveKind::send:
        transfer->first_round = {to(call.peer, message_tag, call.input, call.bytes())};
        break;
      case CollectiveKind::recv:
        transfer->first_round = {from(call.peer, message_tag, call.output, call.bytes())};
        break;
      case CollectiveKind::all_gather:
      case CollectiveKind::all_to_all:
      case CollectiveKind::uneven_all_to_all:
        plan_exchange(call, *transfer);
        break;
      case CollectiveKind::broadcast:
        plan_broadcast(call, *transfer);
        break;
      default:
        plan_reduction(call, *transfer);
    }
    engine_->start(transfer);
    return std::make_unique<MpiRequest>(engine_, transfer);
  }

 private:
  struct Share {
    size_t offset;
    size_t bytes;
  };

  /// The part of the data that a member reduces or passes on.
  Share share_of(const Call& call, int member) const {
    if (call.kind == CollectiveKind::reduce_scatter) return {member * call.bytes(), call.bytes()};
    const auto start = [&](int index) { return call.count * index / size() * element_size(call.dtype); };
    return {start(member), start(member + 1) - start(member)};
  }

  Parcel to(int member, Tag tag, const std::byte* data, size_t bytes) const {
    return {
        .peer = members().ranks[member], .tag = tags_[member] + tag, .is_send = true, .source = data, .bytes = bytes};
  }
  Parcel from(int member, Tag tag, std::byte* data, size_t bytes) const {
    return {.peer = members().ranks[member], .tag = tags_[member] + tag, .target = data, .bytes = bytes};
  }

  void plan_exchange(const Call& call, Transfer& transfer) const {
    const std::vector<MemberPart> inputs = input_parts(call, size());
    const std::vector<MemberPart> outputs = output_parts(call, size());
    const auto source = [&](int member) { return call.input + inputs[member].offset; };
    const auto target = [&](int member) { return call.output + outputs[member].offset; };
    for (const int other : others_) {
      transfer.first_round.push_back(from(other, first_round_tag, target(other), outputs[other].bytes));
      transfer.first_round.push_back(to(other, first_round_tag, source(other), inputs[other].bytes));
    }
    // The ends of an uneven exchange may disagree on whether a part is empty, and only a message can show that.
    for (Parcel& parcel : transfer.first_round) parcel.travels_empty = true;
    const size_t own_bytes = inputs[rank()].bytes;
    if (own_bytes > 0 && target(rank()) != source(rank())) std::memcpy(target(rank()), source(rank()), own_bytes);
  }

  /// The root deals out shares, and the others pass theirs on.
  void plan_broadcast(const Call& call, Transfer& transfer) const {
    const Share own = share_of(call, rank());
    for (const int other : others_) {
      const Share theirs = share_of(call, other);
      if (rank() == call.peer) {
        transfer.first_round.push_back(to(other, first_round_tag, call.input + theirs.offset, theirs.bytes));
        transfer.second_round.push_back(to(other, second_round_tag, call.input + own.offset, own.bytes));
        continue;
      }
      transfer.second_round.push_back(from(other, second_round_tag, call.output + theirs.offset, theirs.bytes));
      if (other == call.peer) {
        transfer.first_round.push_back(from(other, first_round_tag, call.output + own.offset, own.bytes));
      } else {
        transfer.second_round.push_back(to(other, second_round_tag, call.output + own.offset, own.bytes));
      }
    }
  }

  /// Each member reduces its share, and passes the result to those that want it.
  void plan_reduction(const Call& call, Transfer& transfer) const {
    const Share own = share_of(call, rank());
    transfer.scratch.reset(new std::byte[own.bytes * (size() - 1)]);
    std::vector<const std::byte*> terms(size(), call.input + own.offset);
    std::byte* result = transfer.scratch.get();
    if (call.output != nullptr) result = call.output + (call.kind == CollectiveKind::reduce_scatter ? 0 : own.offset);

    std::byte* term = transfer.scratch.get();
    for (const int other : others_) {
      const Share theirs = share_of(call, other);
      terms[other] = term;
      transfer.first_round.push_back(from(other, first_round_tag, term, own.bytes));
      transfer.first_round.push_back(to(other, first_round_tag, call.input + theirs.offset, theirs.bytes));
      term += own.bytes;
      if (call.kind == CollectiveKind::reduce_scatter) continue;
      if (call.output != nullptr) {
        transfer.second_round.push_back(from(other, second_round_tag, call.output + theirs.offset, theirs.bytes));
      }
      if (call.kind == CollectiveKind::all_reduce || other == call.peer) {
        transfer.second_round.push_back(to(other, second_round_tag, result, own.bytes));
      }
    }
    const auto count = static_cast<int64_t>(own.bytes / element_size(call.dtype));
    transfer.after_first_round = [=] { combine(terms, result, count, call.dtype, call.reduction); };
  }

  std::shared_ptr<Engine> engine_;
  std::vector<int> tags_;    ///< The first one, for each member.
  std::vector<int> others_;  ///< Starting after this rank, so that not all turn to the same one first.
};

}  // namespace

std::shared_ptr<Communicator> open_group(std::shared_ptr<Engine> engine, Membership members) {
  return std::make_shared<MpiCommunicator>(std::move(engine), std::move(members));
}

}  // namespace tessera::detail::mpi
