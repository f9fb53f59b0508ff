#include "distributed/collectives/communicator.h"

#include <numeric>

#include "core/errors/fail.h"
#include "distributed/collectives/pending_work.h"

namespace tessera::detail {

Membership Membership::of_world(int rank, int size, Device device, std::shared_ptr<CallTracker> tracker) {
  Membership members{.ranks = std::vector<int>(size), .rank = rank, .device = device, .tracker = std::move(tracker)};
  std::iota(members.ranks.begin(), members.ranks.end(), 0);
  return members;
}

std::vector<Array> operands_of(const Launch& work) {
  const auto& collective = work.op.get<op::Collective>();
  return {collective.input, collective.output};
}

void Communicator::enqueue(const op::Collective& collective, const Launch& work) {
  const Call call{collective.call, collective.input.data<std::byte>(), collective.output.data<std::byte>()};
  CollectiveState& state = *collective.state;
  state.ticket = next_ticket(call);
  state.request = post(call, state.ticket, work);
}

void Communicator::start(const op::Collective& collective) {
  const auto self = std::static_pointer_cast<Communicator>(collective.group);
  *collective.state->replayed =
      dist::Work(start_counted_call(self, collective.call, collective.input, collective.output));
}

void Communicator::wait(const op::Collective& collective) { collective.state->replayed->wait(); }

std::unique_ptr<Request> Communicator::post(const Call& /*call*/, const Ticket& /*ticket*/, const Launch& /*work*/) {
  return nullptr;
}

std::shared_ptr<Communicator> Communicator::open_subgroup(Membership members) {
  return std::make_shared<Communicator>(std::move(members));
}

int Communicator::place_in_channel(const CollectiveCall& call) const {
  if (!call.is_message()) return rank();
  return call.kind == CollectiveKind::send ? 0 : 1;
}

Ticket Communicator::next_ticket(const CollectiveCall& call) const {
  if (!call.is_message()) return tracker().next_ticket(members_.name, members_.ranks);
  const bool sends = call.kind == CollectiveKind::send;
  const int from = members_.ranks[sends ? rank() : call.peer];
  const int to = members_.ranks[sends ? call.peer : rank()];
  return tracker().next_ticket(text("{}:{}>{}", members_.name, from, to), {from, to});
}

Membership Communicator::next_subgroup(const std::vector<int>& ranks) {
  Membership subgroup{.name = text("{}/{}.{}", members_.name, subgroups_++, ranks.front()),
                      .device = members_.device,
                      .tracker = members_.tracker};
  for (const int member : ranks) {
    if (member == rank()) subgroup.rank = static_cast<int>(subgroup.ranks.size());
    subgroup.ranks.push_back(members_.ranks[member]);
  }
  return subgroup;
}

}  // namespace tessera::detail
