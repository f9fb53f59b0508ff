#include "distributed/whole_update/owner_plan.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace tessera::detail {
namespace {

/// The holder with the least work, and among equals the one that has to fetch the least.
int choose_owner(const Holders& holders, const std::vector<double>& loads) {
  std::vector<int64_t> at_hand(loads.size());
  for (const Holders::Part& part : holders.parts) {
    for (const int rank : part.replicas) at_hand[rank] = part.size();
  }
  return std::ranges::min(holders.ranks, {}, [&](int rank) { return std::pair(loads[rank], -at_hand[rank]); });
}

/// The owner itself if it can be. Otherwise it is the replica that lies as far along the replicas as the owner lies
/// along the holders, which under hybrid sharding is the one in the owner's ZeRO group.
int choose_source(const Holders& holders, const Holders::Part& part, int owner) {
  if (std::ranges::binary_search(part.replicas, owner)) return owner;
  const auto place = std::ranges::lower_bound(holders.ranks, owner) - holders.ranks.begin();
  return part.replicas[place * std::ssize(part.replicas) / std::ssize(holders.ranks)];
}

void add_routes(OwnerRound& round, size_t parameter, const Holders& holders, int owner, int rank) {
  if (owner == rank) round.owned[parameter] = holders.shape;
  for (const Holders::Part& part : holders.parts) {
    const int source = choose_source(holders, part, owner);
    round.crosses_ranks |= source != owner;
    if (source == rank) round.as_source.push_back({parameter, owner, part});
    if (owner == rank) round.as_owner.push_back({parameter, source, part});
    if (std::ranges::binary_search(part.replicas, rank))
      round.broadcasts[{part.replicas, source}].push_back({parameter, part.size()});
  }
}

}  // namespace

// The costliest parameter goes first. That balances the owners, and also each round, where all wait for the slowest.
std::vector<OwnerRound> plan_rounds(const std::vector<Holders>& parameters, const std::vector<double>& costs, int rank,
                                    int64_t round_size, std::vector<double>& loads) {
  std::vector<size_t> order(parameters.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t parameter) { return costs[parameter]; });

  struct Progress {
    size_t round = 0;
    int64_t elements = 0;
  };
  std::vector<Progress> progress(loads.size());
  std::vector<OwnerRound> rounds;
  for (const size_t parameter : order) {
    const Holders& holders = parameters[parameter];
    if (holders.ranks.empty()) continue;
    const int owner = choose_owner(holders, loads);
    loads[owner] += costs[parameter];
    Progress& own = progress[owner];
    if (own.elements > 0 && own.elements + holders.shape.numel() > round_size) own = {.round = own.round + 1};
    own.elements += holders.shape.numel();
    if (own.round == rounds.size()) rounds.emplace_back();
    add_routes(rounds[own.round], parameter, holders, owner, rank);
  }
  for (OwnerRound& round : rounds) {
    std::ranges::stable_sort(round.as_source, {}, &OwnerRound::Transfer::peer);
    std::ranges::stable_sort(round.as_owner, {}, &OwnerRound::Transfer::peer);
  }
  return rounds;
}

}  // namespace tessera::detail
