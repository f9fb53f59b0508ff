#pragma once

#include <vector>

#include "distributed/pipeline_options.h"
#include "nn/segmented.h"

namespace tessera::detail {

/// The default number of layers in each of `stages * chunks_per_stage` chunks.
std::vector<int64_t> deal_layers(int64_t layers, int stages, int chunks_per_stage);

/// Each chunk's first segment, and then the number of segments. Throws InputError for a split that cannot be made.
std::vector<size_t> chunk_bounds(const std::vector<nn::Segment>& segments, int stages,
                                 const dist::PipelineOptions& options);

}  // namespace tessera::detail
