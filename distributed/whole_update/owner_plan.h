#pragma once

#include <map>
#include <utility>
#include <vector>

#include "distributed/whole_update/holders.h"

namespace tessera::detail {

/// One rank's share in updating some of the parameters. Of the replicas of each part, one is its *source*: it sends the
/// part's input to the parameter's owner, gets the result back, and broadcasts that to the other replicas.
struct OwnerRound {
  /// A part on its way between its source and its owner.
  struct Transfer {
    size_t parameter;
    int peer;
    Holders::Part part;
  };
  struct Shard {
    size_t parameter;
    int64_t size;
  };

  bool crosses_ranks = false;  ///< Some rank is the source for another. This is the same on all ranks.
  std::map<size_t, Shape> owned;
  // Ordered by peer, as the all-to-all lays them out.
  std::vector<Transfer> as_source;
  std::vector<Transfer> as_owner;
  /// This rank's shards, by their replicas and their source. That is one order of the broadcasts for all ranks.
  std::map<std::pair<std::vector<int>, int>, std::vector<Shard>> broadcasts;
};

/// Chooses each parameter's owner among the ranks that hold it, and returns the rounds of `rank`. In a round an owner
/// has `round_size` elements at most, or one parameter. `loads` has each rank's costs so far, and gains the new ones.
std::vector<OwnerRound> plan_rounds(const std::vector<Holders>& parameters, const std::vector<double>& costs, int rank,
                                    int64_t round_size, std::vector<double>& loads);

}  // namespace tessera::detail
