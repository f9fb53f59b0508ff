#pragma once

#include <cstdint>
#include <vector>

namespace tessera::data {

/// Selects one of `world` contiguous slices of each global batch. Their sizes differ by at most one.
struct Shard {
  int rank = 0;
  int world = 1;
};

struct SamplerOptions {
  int64_t batch_size = 1;  ///< The global batch size.
  bool shuffle = false;    ///< An endless dataset is always read in order.
  bool drop_last = false;
  uint64_t seed = 0;
};

/// The samples that one rank takes at one step.
struct BatchIndices {
  std::vector<int64_t> indices{};
  int64_t epoch = 0;
  int64_t first_sample = 0;
  int64_t global_size = 0;
};

/// Chooses the samples for each step of a run. The order is a pure function of the seed and the epoch, so resuming
/// needs only the step, on any number of ranks. Time and memory do not grow with the dataset.
class Sampler {
 public:
  explicit Sampler(int64_t dataset_size, const SamplerOptions& options = {});

  int64_t dataset_size() const { return dataset_size_; }
  const SamplerOptions& options() const { return options_; }
  int64_t steps_per_epoch() const { return steps_per_epoch_; }
  /// Returns a shard's samples at `step`, which counts from 0 over all epochs.
  BatchIndices at(int64_t step, Shard shard = {}) const;

 private:
  int64_t dataset_size_;
  SamplerOptions options_;
  int64_t steps_per_epoch_ = 0;
};

}  // namespace tessera::data
