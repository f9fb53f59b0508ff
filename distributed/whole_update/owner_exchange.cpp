#include "distributed/whole_update/owner_exchange.h"

#include <algorithm>
#include <deque>
#include <set>
#include <utility>

#include "autograd/engine/tensor_impl.h"
#include "core/array/array_ops.h"

namespace tessera::detail {
namespace {

using Transfers = std::vector<OwnerRound::Transfer>;

int64_t total_size(const Transfers& transfers) {
  int64_t size = 0;
  for (const OwnerRound::Transfer& transfer : transfers) size += transfer.part.size();
  return size;
}

std::vector<int64_t> sizes_by_peer(const Transfers& transfers, int ranks) {
  std::vector<int64_t> sizes(ranks);
  for (const OwnerRound::Transfer& transfer : transfers) sizes[transfer.peer] += transfer.part.size();
  return sizes;
}

/// Calls `visit` with each transfer and its elements in `buffer`.
template <class Visit>
void for_each_transfer(const Transfers& transfers, const Array& buffer, const Visit& visit) {
  int64_t first = 0;
  for (const OwnerRound::Transfer& transfer : transfers) {
    visit(transfer, buffer.narrow(0, first, transfer.part.size()));
    first += transfer.part.size();
  }
}

/// A source has one part of a parameter at most.
std::map<size_t, Array> source_parts(const OwnerRound& round, const Array& buffer) {
  std::map<size_t, Array> parts;
  for_each_transfer(round.as_source, buffer,
                    [&](const OwnerRound::Transfer& transfer, const Array& part) { parts[transfer.parameter] = part; });
  return parts;
}

/// The whole inputs of the parameters that this rank owns, in the order of `round.owned`.
std::vector<Array> assemble(const OwnerRound& round, const Array& received) {
  std::map<size_t, Array> wholes;
  std::vector<Array> listed;
  listed.reserve(round.owned.size());
  for (const auto& [parameter, shape] : round.owned)
    listed.push_back(wholes[parameter] = Array::empty(shape, received.dtype(), received.device()));
  for_each_transfer(round.as_owner, received, [&](const OwnerRound::Transfer& transfer, const Array& part) {
    for (const Piece& piece : pieces_of(transfer.part.placement, part))
      copy_into(box_of(wholes[transfer.parameter], piece), piece.values);
  });
  return listed;
}

}  // namespace

OwnerExchange::OwnerExchange(const FlatModel& flat, dist::Mesh mesh, int64_t round_size)
    : flat_(flat), mesh_(std::move(mesh)), round_size_(round_size), loads_(mesh_.all().size()) {}

void OwnerExchange::run(const WholeUpdate& update) {
  const std::vector<OwnerRound>& rounds = rounds_for(update);
  std::deque<Arrival> inputs;
  std::deque<Arrival> results;
  // In each turn one round sends its inputs, the one before it computes, and the one before that applies its results.
  for (size_t turn = 0; turn < rounds.size() + 2; ++turn) {
    if (turn < rounds.size()) inputs.push_back(send_inputs(rounds[turn], update));
    if (turn >= 1 && turn <= rounds.size()) {
      results.push_back(send_results(rounds[turn - 1], update, inputs.front()));
      inputs.pop_front();
    }
    if (turn >= 2) {
      apply_results(rounds[turn - 2], update, results.front());
      results.pop_front();
    }
  }
}

const std::vector<OwnerRound>& OwnerExchange::rounds_for(const WholeUpdate& update) {
  if (const auto known = rounds_.find(update.parameters); known != rounds_.end()) return known->second;
  const std::vector<Holders> holders = find_holders(flat_, mesh_, update.parameters);
  open_replica_groups(holders);
  return rounds_[update.parameters] = plan_rounds(holders, update.costs, mesh_.all().rank(), round_size_, loads_);
}

/// All ranks take part in making any subgroup, and one call can make several that do not overlap.
void OwnerExchange::open_replica_groups(const std::vector<Holders>& parameters) {
  const dist::ProcessGroup& all = mesh_.all();
  std::set<std::vector<int>> missing;
  for (const Holders& holders : parameters) {
    for (const Holders::Part& part : holders.parts) {
      const auto [entry, is_new] = replica_groups_.try_emplace(part.replicas);
      if (std::ssize(part.replicas) == all.size()) {
        entry->second = all;
      } else if (is_new && part.replicas.size() > 1) {
        missing.insert(part.replicas);
      }
    }
  }
  while (!missing.empty()) {
    std::vector<bool> is_taken(all.size());
    std::vector<int> own{all.rank()};
    std::erase_if(missing, [&](const std::vector<int>& ranks) {
      if (std::ranges::any_of(ranks, [&](int rank) -> bool { return is_taken[rank]; })) return false;
      for (const int rank : ranks) is_taken[rank] = true;
      if (std::ranges::binary_search(ranks, all.rank())) own = ranks;
      return true;
    });
    replica_groups_[own] = all.subgroup(own);
  }
}

OwnerExchange::Arrival OwnerExchange::exchange(const OwnerRound& round, const Array& sent, const Transfers& to,
                                               const Transfers& from) const {
  if (!round.crosses_ranks) return {sent};
  const dist::ProcessGroup& all = mesh_.all();
  const Array received = Array::empty({total_size(from)}, sent.dtype(), sent.device());
  return {received, all.all_to_all_single(wrap(received), wrap(sent), sizes_by_peer(from, all.size()),
                                          sizes_by_peer(to, all.size()))};
}

OwnerExchange::Arrival OwnerExchange::send_inputs(const OwnerRound& round, const WholeUpdate& update) const {
  // On the mesh's device, so that offloaded parameters are computed there too.
  const Array sent = Array::empty({total_size(round.as_source)}, update.input_dtype, mesh_.all().device());
  const std::map<size_t, Array> parts = source_parts(round, sent);
  for (const auto& [route, shards] : round.broadcasts) {
    for (const OwnerRound::Shard& shard : shards) {
      const Array input = update.input(shard.parameter);
      if (const auto part = parts.find(shard.parameter); part != parts.end()) copy_into(part->second, input);
    }
  }
  return exchange(round, sent, round.as_source, round.as_owner);
}

OwnerExchange::Arrival OwnerExchange::send_results(const OwnerRound& round, const WholeUpdate& update,
                                                   Arrival& inputs) const {
  inputs.work.wait();
  std::vector<Array> wholes = assemble(round, inputs.values);
  inputs.values = {};
  wholes = update.compute(std::move(wholes));

  std::map<size_t, Array> results;
  auto whole = wholes.begin();
  for (const auto& [parameter, shape] : round.owned) results[parameter] = *whole++;
  // Nothing else writes the padding of a slice.
  const Array sent = full_array({total_size(round.as_owner)}, 0, update.result_dtype, mesh_.all().device());
  for_each_transfer(round.as_owner, sent, [&](const OwnerRound::Transfer& transfer, const Array& part) {
    take_owned(transfer.part.placement, part, results[transfer.parameter]);
  });
  return exchange(round, sent, round.as_owner, round.as_source);
}

void OwnerExchange::apply_results(const OwnerRound& round, const WholeUpdate& update, Arrival& results) const {
  results.work.wait();
  const std::map<size_t, Array> returned = source_parts(round, results.values);

  struct Broadcast {
    std::vector<std::pair<size_t, Array>> parts;
    dist::Work work{};
  };
  std::deque<Broadcast> running;
  const auto apply_oldest = [&] {
    running.front().work.wait();
    for (const auto& [parameter, part] : running.front().parts) update.apply(parameter, part);
    running.pop_front();
  };
  for (const auto& [route, shards] : round.broadcasts) {
    const auto& [replicas, source] = route;
    if (replicas.size() == 1) {
      for (const OwnerRound::Shard& shard : shards) update.apply(shard.parameter, returned.at(shard.parameter));
      continue;
    }
    int64_t size = 0;
    for (const OwnerRound::Shard& shard : shards) size += shard.size;
    const Array message = Array::empty({size}, update.result_dtype, mesh_.all().device());
    Broadcast& broadcast = running.emplace_back();
    int64_t first = 0;
    for (const OwnerRound::Shard& shard : shards) {
      const Array& part = broadcast.parts.emplace_back(shard.parameter, message.narrow(0, first, shard.size)).second;
      if (source == mesh_.all().rank()) copy_into(part, returned.at(shard.parameter));
      first += shard.size;
    }
    const auto root = static_cast<int>(std::ranges::lower_bound(replicas, source) - replicas.begin());
    broadcast.work = replica_groups_.at(replicas).broadcast(wrap(message), root);
    // One broadcast travels while the one before it is applied.
    if (running.size() > 1) apply_oldest();
  }
  if (!running.empty()) apply_oldest();
}

}  // namespace tessera::detail
