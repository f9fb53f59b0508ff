#pragma once

#include <cstdint>
#include <vector>

#include "../autograd/graph_call.h"
#include "../autograd/tensor.h"
#include "../core/random.h"

namespace tessera::data {

/// Consecutive samples of one global batch: the whole batch, one rank's shard, or a micro-batch.
struct Batch {
  std::vector<Tensor> tensors{};  ///< Dimension 0 indexes the samples.
  int64_t epoch = 0;
  int64_t step = 0;          ///< The number of global batches before this one, over all epochs.
  int64_t first_sample = 0;  ///< The index, in the global batch, of this batch's first sample.
  int64_t global_size = 0;   ///< The number of samples in the global batch, over all ranks.
  /// The dataset index of each sample, if the batch came from a loader.
  std::vector<int64_t> indices{};

  /// Returns the number of samples. A rank's shard of a short last batch may be empty.
  int64_t size() const;
  const Tensor& operator[](int64_t index) const;
  /// Returns the position to pass to a SamplePositionGuard.
  SamplePosition position() const { return {.step = step, .first_sample = first_sample}; }

  /// Returns views of samples [start, start + length).
  Batch narrow(int64_t start, int64_t length) const;
  /// Splits the batch into micro-batches of `split_size` samples. The last may be smaller, and an empty batch has none.
  std::vector<Batch> split(int64_t split_size) const;
  Batch to(Device device) const;
};

}  // namespace tessera::data

namespace tessera::detail {

/// A batch passes its position to a graph, so that replays draw the right dropout masks.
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
