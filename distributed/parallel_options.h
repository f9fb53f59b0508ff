#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pipeline_options.h"
#include "tensor_plan.h"

namespace tessera::dist {

struct ParallelOptions {
  /// What is divided among the data ranks: 0 nothing, 1 optimizer state, 2 gradients too, 3 weights too.
  int zero_stage = 0;
  /// How many consecutive data ranks share one copy of what is divided. 0 or less: all of them.
  int zero_group = 0;

  /// Needed when the mesh has a tensor axis, unless the model is a bundled one.
  Plan plan{};
  /// Splits activations by token between the plan's tensor-parallel layers.
  bool sequence_parallel = false;
  PipelineOptions pipeline{};

  /// The most elements in one gradient reduction, unless a single parameter or stage-3 unit has more.
  int64_t bucket_size = int64_t{1} << 23;
  bool overlap_grad_reduce = true;
  /// Updated weights arrive during the next forward pass, and stage 3 prefetches a unit.
  bool overlap_param_gather = true;
  /// At stage 3, the weights of tensors with at most this many elements stay whole.
  int64_t whole_tensor_size = int64_t{1} << 15;
  /// Paths, with `*` for one part, of the modules whose weights stage 3 gathers together. Empty: the elements of the
  /// outermost lists of modules, and the other modules beside those lists.
  std::vector<std::string> units{};
  /// Keeps master weights and optimizer state in host memory, and updates them there.
  bool offload = false;
  /// BatchNorm layers use the statistics of all the data ranks' samples.
  bool sync_batch_norm = false;
};

}  // namespace tessera::dist
