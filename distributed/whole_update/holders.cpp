#include "distributed/whole_update/holders.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "distributed/sharding/buckets.h"

namespace tessera::detail {
namespace {

using Words = std::vector<int64_t>;
/// For one parameter: the ranks that hold it, by the words that describe their shards.
using RanksByShard = std::map<Words, std::vector<int>>;

Words words_of(const Placement& placement) {
  Words words{placement.owned_begin, placement.owned_end};
  if (!placement.slice) return words;
  words.insert(words.end(), {placement.slice->dim, placement.slice->size});
  for (const Slice::Range& range : placement.slice->ranges) words.insert(words.end(), {range.start, range.length});
  return words;
}

Placement placement_from(const Words& words, const Shape& shape) {
  auto word = words.begin();
  Placement placement{.global_shape = shape, .slice = {}, .owned_begin = *word++, .owned_end = *word++};
  if (word == words.end()) return placement;
  Slice slice{.dim = static_cast<int>(*word++), .ranges = {}, .size = *word++};
  for (; word != words.end(); word += 2) slice.ranges.push_back({word[0], word[1]});
  placement.slice = std::move(slice);
  return placement;
}

const Placement& own_placement(const FlatParameter& parameter) { return shard_of(parameter.impl())->placement; }

/// Each rank sends, for each parameter that it holds, its place in the list and the number of words that follow.
std::vector<RanksByShard> ask_ranks(const FlatModel& flat, const dist::Mesh& mesh,
                                    const std::vector<size_t>& parameters) {
  Words own;
  for (size_t place = 0; place < parameters.size(); ++place) {
    const FlatParameter& parameter = flat.parameters[parameters[place]];
    if (parameter.bucket == nullptr) continue;
    const Words shard = words_of(own_placement(parameter));
    own.insert(own.end(), {static_cast<int64_t>(place), std::ssize(shard)});
    own.insert(own.end(), shard.begin(), shard.end());
  }
  const std::vector<std::string> answers =
      mesh.all().all_gather_bytes({reinterpret_cast<const char*>(own.data()), own.size() * sizeof(int64_t)});

  std::vector<RanksByShard> found(parameters.size());
  for (int rank = 0; rank < mesh.all().size(); ++rank) {
    Words words(answers[rank].size() / sizeof(int64_t));
    std::ranges::copy(answers[rank], reinterpret_cast<char*>(words.data()));
    for (auto word = words.begin(); word != words.end(); word += 2 + word[1])
      found[word[0]][Words(word + 2, word + 2 + word[1])].push_back(rank);
  }
  return found;
}

/// The planner's ranks cannot be asked. Those of this stage have buckets like this rank's, and slices of the same size,
/// which is all that the costs depend on. The parameters of other stages and expert ranks are left with no holder.
RanksByShard simulate_ranks(const dist::Mesh& mesh, const FlatParameter& parameter) {
  RanksByShard found;
  const Bucket* bucket = parameter.bucket;
  if (bucket == nullptr) return found;
  const dist::ProcessGroup& peers = bucket->groups().peers;
  const auto within = [&](int64_t shard) {
    return std::clamp<int64_t>(shard * bucket->shard_size - parameter.offset, 0, parameter.local_shape.numel());
  };
  Placement placement = own_placement(parameter);
  for (int peer = 0; peer < peers.size(); ++peer) {
    const int64_t shard = peer % (bucket->size / bucket->shard_size);
    placement.owned_begin = within(shard);
    placement.owned_end = within(shard + 1);
    for (int slice = 0; slice < mesh.tensor().size(); ++slice) {
      Words words = words_of(placement);
      // An empty range tells the slices apart.
      if (placement.slice) words.insert(words.end(), {slice / parameter.layout.slice_copies, 0});
      found[words].push_back(peers.global_rank(peer) + mesh.tensor().global_rank(slice) - mesh.all().rank());
    }
  }
  return found;
}

}  // namespace

std::vector<Holders> find_holders(const FlatModel& flat, const dist::Mesh& mesh,
                                  const std::vector<size_t>& parameters) {
  const bool is_simulated = mesh.all().device().is_meta();
  const std::vector<RanksByShard> asked =
      is_simulated ? std::vector<RanksByShard>() : ask_ranks(flat, mesh, parameters);
  std::vector<Holders> all(parameters.size());
  for (size_t place = 0; place < parameters.size(); ++place) {
    const FlatParameter& parameter = flat.parameters[parameters[place]];
    Holders& holders = all[place];
    holders.shape = own_placement(parameter).global_shape;
    for (const auto& [words, ranks] : is_simulated ? simulate_ranks(mesh, parameter) : asked[place]) {
      holders.ranks.insert(holders.ranks.end(), ranks.begin(), ranks.end());
      Holders::Part part{placement_from(words, holders.shape), ranks};
      if (part.size() > 0) holders.parts.push_back(std::move(part));
    }
    std::ranges::sort(holders.ranks);
  }
  return all;
}

}  // namespace tessera::detail
