#pragma once

#include "core/graph/dataflow.h"

// Rewrites keep a trace's effect on its results and on outside memory.
namespace tessera::detail::graphs {

/// Applies all of them, in order.
void optimize(Trace& trace, bool fuses);

/// On a GPU: a convolution over patches becomes a matrix product, and the others' copies of filters become steps.
void lower_convolutions(Trace& trace);
/// Has a weight's update write the copy that the next replay would make of it. See carried_copies.h.
void carry_copies(Dataflow& flow);

/// Max pooling before ReLU rather than after it, which leaves ReLU a fraction of the elements. On a CPU, a 2 by 2
/// pooling in training joins its ReLU instead.
void pool_before_relu(Dataflow& flow, size_t step);
/// Joins elementwise operations into op::FusedMap.
void fuse_maps(Dataflow& flow);

/// On a CPU: moves the update of each large parameter into backward, to where nothing needs its old value any more.
void update_early(Trace& trace);

}  // namespace tessera::detail::graphs
