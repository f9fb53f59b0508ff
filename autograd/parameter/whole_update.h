#pragma once

#include <functional>
#include <vector>

#include "core/array/array.h"

namespace tessera::detail {

/// An optimizer's update that needs each distributed parameter whole, as Muon's does. One rank, the parameter's owner,
/// computes it. The functions identify a parameter by its place in `parameters`.
struct WholeUpdate {
  std::vector<size_t> parameters;  ///< Each one's `Shard::index`.
  std::vector<double> costs;       ///< Of computing each one's result, in any unit.
  DType input_dtype;
  DType result_dtype;
  /// Returns the flat input for the elements in this rank's shard. It is called once for each shard that is not empty.
  std::function<Array(size_t)> input;
  /// Maps some parameters' whole inputs to results of the same shapes.
  std::function<std::vector<Array>(std::vector<Array>)> compute;
  /// Takes the flat result for this rank's shard. Ranks that have the same shard get the same bits.
  std::function<void(size_t, const Array&)> apply;
};

/// A `ShardOwner` that can run such updates derives from this too.
class WholeUpdater {
 public:
  virtual ~WholeUpdater() = default;

  /// A collective, to which all ranks give the same parameters and costs.
  virtual void run(const WholeUpdate& update) = 0;
};

}  // namespace tessera::detail
