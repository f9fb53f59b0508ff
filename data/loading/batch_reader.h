#pragma once

#include <cstdint>
#include <stop_token>
#include <vector>

#include "data/loader.h"

namespace tessera::detail {

/// Reads the batch of any step. It keeps no position, so any number of threads may use it at once.
class BatchReader {
 public:
  /// `options.seed` must be set.
  BatchReader(data::SharedDataset dataset, data::DataLoaderOptions options);

  const data::Dataset& dataset() const { return *dataset_; }
  const data::DataLoaderOptions& options() const { return options_; }
  const data::Sampler& sampler() const { return sampler_; }
  /// No thread may be reading.
  void reseed(uint64_t seed);

  /// False where reading is only a gather that the batch's own device does faster than a worker could.
  bool gains_from_workers() const;
  /// This rank's samples, collated. Any mixing partners from other ranks' shards follow them.
  data::Batch read(int64_t step, const std::stop_token& stop = {}) const;
  /// Moves a batch to its device and transforms it.
  data::Batch finish(data::Batch batch) const;

 private:
  bool reads_partners() const { return options_.mix && options_.shard.world > 1; }
  data::Batch transformed(data::Batch batch) const;
  std::vector<Tensor> collate(const data::Batch& batch, const std::vector<int64_t>& indices,
                              const std::stop_token& stop) const;

  data::SharedDataset dataset_;
  data::DataLoaderOptions options_;
  data::Sampler sampler_;
  std::vector<Tensor> in_memory_;  ///< The whole set, where batches are gathered from it.
};

}  // namespace tessera::detail
