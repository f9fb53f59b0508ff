#include "distributed/collectives/communicator.h"

#include <numeric>

#include "core/errors/fail.h"

namespace tessera::detail {

Membership Membership::of_world(int rank, int size, Device device, std::shared_ptr<CallTracker> tracker) {
  Membership members{.ranks = std::vector<int>(size), .rank = rank, .device = device, .tracker = std::move(tracker)};
  std::iota(members.ranks.begin(), members.ranks.end(), 0);
  return members;
}

std::unique_ptr<Request> Communicator::post(const Call& /*call*/, const Ticket& /*ticket*/, const Launch& /*work*/) {
  return nullptr;
}

std::shared_ptr<Communicator> Communicator::open_subgroup(Membership members) {
  return std::make_shared<Communicator>(std::move(members));
}

int Communicator::place_in_channel(const Call& call) const {
  if (!call.is_message()) return rank();
  return call.operation == Operation::send ? 0 : 1;
}

Ticket Communicator::next_ticket(const Call& call) const {
  if (!call.is_message()) return tracker().next_ticket(members_.name, members_.ranks);
  const bool sends = call.operation == Operation::send;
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
