#pragma once

#include <cstdint>
#include <optional>

namespace tessera::detail {

/// Marks an activation of which each tensor-parallel rank holds another shard. Operations pass the mark from their
/// inputs to their results. Dropout reads it to draw another mask on each rank, and tensor parallelism reads it to
/// refuse a shard where a whole tensor is needed.
struct ActivationSharding {
  std::optional<int> tensor_rank{};  ///< Whose shard this is. It is unset for a whole tensor.
  /// The length of the whole sequence, if the shards are runs of tokens and not of features.
  std::optional<int64_t> sequence_length{};

  /// For values that are computed from a tensor marked `source`. Sharding by token wins over sharding by feature.
  void inherit(const ActivationSharding& source) {
    if (source.tensor_rank && !sequence_length) *this = source;
  }
};

}  // namespace tessera::detail
