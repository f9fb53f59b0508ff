#pragma once

#include <memory>

#include "distributed/planner.h"
#include "distributed/world.h"

namespace tessera::detail {

/// The job's own, with the layout's choices.
dist::ParallelOptions parallel_options(const dist::TrainingJob& job, const dist::Layout& layout);

/// The first rank of one stage of a layout, running the real engine on the meta device.
class SimulatedRank {
 public:
  SimulatedRank(const dist::TrainingJob& job, const dist::Layout& layout, int stage);

  nn::ModuleBase& model() const { return *model_; }
  const dist::Layout& layout() const { return layout_; }
  dist::Parallel& parallel() { return parallel_; }
  int64_t sent_bytes() const { return world_.sent_bytes(); }

  /// A share of `samples` samples, in a global batch where every data rank has as many.
  data::Batch make_batch(int64_t samples) const;
  /// One optimizer step, on the first `samples` of a share. The gradients stay.
  void step(const data::Batch& share, int64_t samples);

 private:
  const dist::TrainingJob& job_;
  dist::Layout layout_;
  dist::World world_;
  std::shared_ptr<nn::ModuleBase> model_;
  dist::Parallel parallel_;
  std::unique_ptr<optim::Optimizer> optimizer_;
};

}  // namespace tessera::detail
