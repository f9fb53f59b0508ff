#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pipeline_options.h"
#include "tensor_plan.h"

namespace tessera::dist {

/// For a mesh with a context axis, whose ranks each take a part of every sequence.
struct ContextOptions {
  /// The indices of the batch's tensors that hold the sequence, in dimension 1. The ranks split these, and each keeps
  /// the others whole. Only an `nn::CausalLM` may leave it empty, which then means all the tensors [B, L, ...].
  std::vector<int64_t> sequence_inputs{};
  /// In the first step and the first evaluation, throws InputError if the model or the loss mixes tokens outside
  /// attention, or numbers them from 0 on every rank.
  bool check_model = true;
};

struct ParallelOptions {
  /// What is sharded across the data and context ranks: 0 nothing, 1 optimizer state, 2 also gradients, 3 also weights.
  int zero_stage = 0;
  /// Shards within groups of this many consecutive data and context ranks, and replicates across groups. 0 or less
  /// means one group of all of them.
  int zero_group = 0;

  /// The tensor-parallel plan. A mesh with a tensor axis needs one, unless the model is a bundled one.
  Plan plan{};
  /// Shards activations along the sequence between the plan's tensor-parallel layers.
  bool sequence_parallel = false;
  PipelineOptions pipeline{};

  /// The most elements in one gradient bucket, unless a single parameter or ZeRO-3 unit is larger.
  int64_t bucket_size = int64_t{1} << 23;
  bool overlap_grad_reduce = true;
  /// Overlaps the all-gather of updated weights with the next forward pass. At stage 3, prefetches the next unit.
  bool overlap_param_gather = true;
  /// At stage 3, weights with at most this many elements stay replicated.
  int64_t whole_tensor_size = int64_t{1} << 15;
  /// The paths of the modules whose weights stage 3 all-gathers together, with `*` for one path component. By default
  /// the units are the elements of the outermost module lists, and the other modules beside those lists.
  std::vector<std::string> units{};
  /// Keeps master weights and optimizer state in host memory, and updates them there.
  bool offload = false;
  /// Makes BatchNorm layers compute statistics over all data-parallel ranks.
  bool sync_batch_norm = false;
  ContextOptions context{};
};

}  // namespace tessera::dist
