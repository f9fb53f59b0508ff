#pragma once

#include "core/graph/dataflow.h"

// Rewrites keep a trace's effect on its results and on outside memory.
namespace tessera::detail::graphs {

/// Applies all of them, in order.
void optimize(Trace& trace, bool fuses);

void drop_dead_work(Trace& trace);
/// Has a kernel write straight to where its output was going to be copied.
void drop_copies(Dataflow& flow);

/// Matrix products with activations and bias gradients.
void fuse_products(Dataflow& flow);
/// LayerNorm with residuals, and BatchNorm with activations and pooling.
void fuse_norms(Dataflow& flow);
/// Max pooling before ReLU rather than after it, which leaves ReLU a fraction of the elements.
void pool_before_relu(Dataflow& flow);
void fuse_maps(Dataflow& flow);

}  // namespace tessera::detail::graphs
