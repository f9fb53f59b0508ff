#pragma once

#include <memory>
#include <optional>
#include <string>

#include "distributed/process_group.h"
#include "distributed/tensor_parallel/partition.h"
#include "nn/module_base.h"

// The hooks that make ordinary modules compute with their slices.
namespace tessera::detail {

/// What the column layers of one module share during a call of it. Those that read the same tensor, as the projections
/// of attention do, then communicate once for all of them.
struct SiblingInputs;

/// A linear layer or an embedding that a plan splits.
struct SplitLayer {
  std::string path;
  Tensor weight;
  Tensor bias;
  bool transposed = false;
  Partition partition;  ///< Of the outputs, or for a row layer of the inputs.
  dist::ProcessGroup group;
  std::optional<int64_t> token_dim;  ///< Set under sequence parallelism.
  const nn::ModuleBase* module = nullptr;
  std::shared_ptr<SiblingInputs> siblings{};  ///< Set for a column layer.
};

std::shared_ptr<SiblingInputs> make_sibling_inputs();
// For the parent of several column layers. They share nothing outside its calls.
nn::ForwardPreHook open_sharing(std::shared_ptr<SiblingInputs> siblings);
nn::ForwardHook close_sharing(std::shared_ptr<SiblingInputs> siblings);

nn::AroundHook column_forward(SplitLayer layer, bool gather_output);
nn::AroundHook row_forward(SplitLayer layer);
/// For a mixture of experts, whose own `forward` gives one term of its output. `layer.weight` is the router's.
nn::AroundHook experts_forward(SplitLayer layer);
/// A column layer that computes the summed loss instead when it is also given labels: see `summed_head_loss`.
nn::AroundHook head_forward(SplitLayer layer, bool gather_output);
nn::AroundHook embedding_forward(SplitLayer layer, std::optional<int64_t> padding_idx);

/// One of the consecutive modules whose activations are sharded by token. Inside, whole tensors have partial gradients.
struct SequenceModule {
  std::string path;
  int64_t token_dim;
  dist::ProcessGroup group;
};

nn::ForwardPreHook enter_sequence(SequenceModule module, bool is_first);
nn::ForwardHook leave_sequence(SequenceModule module);

/// For a module whose gradients would be wrong if its input were sharded.
nn::ForwardPreHook require_whole_inputs(std::string path);

}  // namespace tessera::detail
