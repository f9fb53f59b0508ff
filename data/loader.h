#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "batch.h"
#include "dataset.h"
#include "sampler.h"
#include "transforms.h"

namespace tessera::data {

/// Joins samples into a batch's tensors, whose dimension 0 counts the samples. Workers call it concurrently.
using Collate = std::function<std::vector<Tensor>(const std::vector<Sample>& samples)>;

/// Stacks each tensor of the samples, which must agree in shape and dtype.
std::vector<Tensor> default_collate(const std::vector<Sample>& samples);

struct DataLoaderOptions {
  int64_t batch_size = 1;  ///< Global: the ranks of `shard` divide it among themselves.
  bool shuffle = false;
  bool drop_last = false;
  std::optional<uint64_t> seed{};  ///< Of the order and the transforms. Unset: the last `manual_seed`.
  Shard shard{};
  std::optional<Device> device{};  ///< Where batches go. Unset: they stay where the samples are.
  Transform transform{};           ///< Runs on the calling thread, once the batch is on `device`.
  Collate collate_fn{};
  /// Threads that read and collate ahead; 0 leaves that to the calling thread. A set in memory uses them only while
  /// its batches cross from the host to a GPU.
  int num_workers = 0;
  int prefetch_factor = 2;  ///< Batches ahead, for each worker.
  /// Copies a set in memory to `device` once, if it takes at most a quarter of the free memory there.
  bool keep_on_device = true;
  /// Runs after `transform`. A rank of several reads and transforms its samples' partners as well as its own.
  PairTransform mix{};
};

/// Turns a dataset into batches. A batch depends on the dataset, the seed and its step, and never on the workers.
class DataLoader {
 public:
  class Iterator;
  struct End {};

  explicit DataLoader(SharedDataset dataset, DataLoaderOptions options = {});
  /// Waits for the samples that workers are reading, and discards the rest.
  ~DataLoader();
  DataLoader(DataLoader&&) noexcept;
  DataLoader& operator=(DataLoader&&) noexcept;

  const Dataset& dataset() const;
  const DataLoaderOptions& options() const;
  /// Batches in an epoch; the same on every rank.
  int64_t size() const;

  /// The step and the epoch of the next batch.
  int64_t step() const;
  int64_t epoch() const;
  void seek(int64_t step);

  /// The next batch, going on into the next epoch. If reading it throws, the loader stays at that step.
  Batch next();
  /// A range-for runs from the next batch to the end of its epoch, so after a `break` the next loop carries on.
  Iterator begin();
  static End end() { return {}; }

  /// The step, with the settings that give it meaning. It is the same on every rank.
  std::map<std::string, Tensor> state_dict() const;
  /// Restores the step and the seed. Throws InputError if the dataset's size or the batching has changed.
  void load_state_dict(const std::map<std::string, Tensor>& state);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

class DataLoader::Iterator {
 public:
  Batch& operator*() { return batch_; }
  Batch* operator->() { return &batch_; }
  Iterator& operator++();
  bool operator==(End /*end*/) const { return loader_ == nullptr; }

 private:
  friend class DataLoader;
  explicit Iterator(DataLoader& loader) : loader_(&loader), batch_(loader.next()), epoch_(batch_.epoch) {}

  DataLoader* loader_;
  Batch batch_;
  int64_t epoch_;
};

}  // namespace tessera::data
