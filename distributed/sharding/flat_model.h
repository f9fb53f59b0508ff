#pragma once

#include <deque>
#include <memory>

#include "distributed/parallel/parallel_state.h"
#include "distributed/sharding/buckets.h"

namespace tessera::detail {

/// The groups that the engine talks in. Gathers and reductions have one each, so that ranks which take different
/// branches need only agree on the order within each.
struct ShardGroups {
  ShardGroups() = default;
  ShardGroups(const dist::Mesh& mesh, int shard_count);

  dist::ProcessGroup gather;    ///< The ranks that share one copy of what is sharded.
  dist::ProcessGroup scatter;   ///< The same ranks. Without sharding, all the data ranks.
  dist::ProcessGroup replicas;  ///< The ranks that own the same shard, where there are shards.
  dist::ProcessGroup data;
  dist::ProcessGroup tensor;
};

/// A model's parameters as buckets. Deques, as their elements point at each other.
struct FlatModel {
  ShardGroups groups;
  int shard_count = 1;
  bool shards_gradients = false;
  std::deque<Member> members;  ///< In the model's order, which is the same on every rank.
  std::deque<Bucket> buckets;
  std::deque<Unit> units;
};

/// How many ranks share one copy of what is sharded. Throws InputError for impossible options.
int checked_shard_count(const dist::Mesh& mesh, const dist::ParallelOptions& options);

/// Lays the parameters out and moves the first rank's weights into the owned shards, one parameter at a time. The
/// values are left for the caller to gather. A collective.
void flatten_model(FlatModel& flat, const ParallelState& state, const LayoutMap& layouts,
                   const std::weak_ptr<ShardOwner>& owner);

/// Moves the buffers to the mesh's device, gives every rank the first one's, and notes which stage updates each.
void place_buffers(const ParallelState& state, const LayoutMap& layouts);

}  // namespace tessera::detail
