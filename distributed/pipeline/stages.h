#pragma once

#include <vector>

#include "distributed/pipeline_options.h"
#include "nn/segmented.h"

namespace tessera::detail {

/// The default number of layers in each of `stages * chunks_per_stage` chunks.
std::vector<int64_t> balance_layers(int64_t layers, int stages, int chunks_per_stage);

/// Each chunk's first segment, and then the number of segments. Throws InputError for a split that cannot be made.
std::vector<size_t> chunk_bounds(const std::vector<nn::Segment>& segments, int stages,
                                 const dist::PipelineOptions& options);

/// The parameters and buffers that each segment uses.
std::vector<std::vector<Tensor>> tensors_by_segment(const nn::Segmented& model);

/// Calls `set_recompute` on the modules that the layers use. Throws unless the model is an `nn::Segmented`.
void recompute_layers(nn::ModuleBase& model);

}  // namespace tessera::detail
