#pragma once

#include <cstdint>
#include <vector>

#include "../autograd/graph_call.h"
#include "../autograd/tensor.h"
#include "../core/random.h"

namespace tessera::data {

/// Consecutive samples of one global batch: all of it, a rank's share, or a micro-batch.
struct Batch {
  std::vector<Tensor> tensors{};  ///< Dimension 0 counts the samples.
  int64_t epoch = 0;
  int64_t step = 0;          ///< Global batches before this one, over all epochs.
  int64_t first_sample = 0;  ///< The place in the global batch of the first sample held here.
  int64_t global_size = 0;   ///< Samples in the global batch, on all ranks together.
  /// From a loader: the index in the dataset of each sample held here.
  std::vector<int64_t> indices{};

  /// Samples held here. A rank's share of a short last batch may be empty.
  int64_t size() const;
  const Tensor& operator[](int64_t index) const;
  /// For a SamplePositionGuard.
  SamplePosition position() const { return {.step = step, .first_sample = first_sample}; }

  /// Views of samples [start, start + length).
  Batch narrow(int64_t start, int64_t length) const;
  /// Micro-batches of `split_size` samples, of which the last may be short. An empty batch has none.
  std::vector<Batch> split(int64_t split_size) const;
  Batch to(Device device) const;
};

}  // namespace tessera::data

namespace tessera::detail {

/// A batch that is passed to a graph brings its place in the run, by which replays key their dropout.
template <>
struct GraphArgument<data::Batch> {
  static void describe(data::Batch& batch, GraphCall& call) {
    describe_argument(batch.tensors, call);
    call.values.push_back(batch.global_size);
    call.epochs.push_back(batch.epoch);
    call.positions.push_back(batch.position());
  }
};

}  // namespace tessera::detail
