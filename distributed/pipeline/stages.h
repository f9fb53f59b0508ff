#pragma once

#include <vector>

#include "distributed/pipeline_options.h"
#include "nn/segmented.h"

namespace tessera::detail {

/// The default number of layers in each of `stages * chunks_per_stage` chunks.
std::vector<int64_t> balance_layers(int64_t layers, int stages, int chunks_per_stage,
                                    dist::PipelineSchedule kind = dist::PipelineSchedule::one_f_one_b);

/// Each chunk's first segment, and then the number of segments. Throws InputError for a split that cannot be made.
std::vector<size_t> chunk_bounds(const std::vector<nn::Segment>& segments, int stages,
                                 const dist::PipelineOptions& options);

/// The parameters and buffers that each segment uses.
std::vector<std::vector<Tensor>> tensors_by_segment(const nn::Segmented& model);

/// For each segment, whether `set_recompute` is on for a module with trainable parameters that it runs.
std::vector<bool> recomputed_segments(const nn::Segmented& model);

/// Whether a chunk may defer its weights' gradients. One that recomputes may not, since they would hold on to the very
/// activations that it dropped.
bool can_defer_weights(const std::vector<bool>& recomputed, const std::vector<size_t>& bounds, int chunk);

/// Calls `set_recompute` on the modules that the layers use. Throws unless the model is an `nn::Segmented`.
void recompute_layers(nn::ModuleBase& model);

}  // namespace tessera::detail
