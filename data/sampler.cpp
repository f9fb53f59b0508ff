#include "data/sampler.h"

#include <algorithm>
#include <numeric>

#include "core/errors/fail.h"
#include "data/dataset.h"
#include "data/loading/loader_settings.h"
#include "data/loading/permutation.h"

namespace tessera::data {

using detail::fail;

Sampler::Sampler(int64_t dataset_size, const SamplerOptions& options) : dataset_size_(dataset_size), options_(options) {
  if (options.batch_size < 1) fail("Sampler: batch_size is {}; it must be at least 1", options.batch_size);
  if (dataset_size < 1) fail("Sampler: the dataset has {} samples; it needs at least one", dataset_size);
  const bool has_short_batch = !options.drop_last && dataset_size % options.batch_size != 0;
  steps_per_epoch_ = dataset_size / options.batch_size + (has_short_batch ? 1 : 0);
  if (steps_per_epoch_ == 0) {
    fail<InputError>("Sampler: with drop_last, {} samples make no batch of {}; use a batch size of at most {}",
                     dataset_size, options.batch_size, dataset_size);
  }
}

BatchIndices Sampler::at(int64_t step, Shard shard) const {
  if (step < 0) fail("Sampler: the step is {}; it cannot be negative", step);
  if (shard.rank < 0 || shard.rank >= shard.world) {
    fail("Sampler: the shard is rank {} of {}; the rank must be in [0, world)", shard.rank, shard.world);
  }
  const int64_t start = step % steps_per_epoch_ * options_.batch_size;
  BatchIndices batch{.epoch = step / steps_per_epoch_,
                     .global_size = std::min(options_.batch_size, dataset_size_ - start)};

  const auto [first_sample, size] = detail::range_of_shard(batch.global_size, shard);
  batch.first_sample = first_sample;
  batch.indices.resize(size);
  std::iota(batch.indices.begin(), batch.indices.end(), start + batch.first_sample);

  if (options_.shuffle && dataset_size_ != Dataset::endless) {
    const detail::Permutation order(dataset_size_,
                                    {options_.seed, detail::data_stream(detail::DataStream::order, batch.epoch)});
    for (int64_t& index : batch.indices) index = order[index];
  }
  return batch;
}

}  // namespace tessera::data
