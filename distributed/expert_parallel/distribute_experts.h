#pragma once

#include <cstdint>
#include <vector>

#include "distributed/parallel/parallel_state.h"

// Expert parallelism. The members of `Mesh::expert` each hold an equal run of every layer's experts, as pipeline stages
// hold runs of layers, and a hook around each `nn::Experts` brings the tokens to them. The sharding engine reduces and
// shards an expert among the ranks that hold it.
namespace tessera::detail {

/// The greatest common divisor of the numbers of experts in the model's layers, or 0 if it has none.
int64_t common_expert_count(const nn::ModuleBase& model);
/// The weights of all the model's experts.
std::vector<Tensor> expert_parameters(const nn::ModuleBase& model);

/// Installs the hooks and fills in `expert_rank`. Throws InputError if the ranks cannot share the experts equally.
void distribute_experts(ParallelState& state, LayoutMap& layouts);

}  // namespace tessera::detail
