#pragma once

#include "core/graph/dataflow.h"

// Rewrites keep a trace's effect on its results and on outside memory.
namespace tessera::detail::graphs {

/// Applies all of them, in order.
void optimize(Trace& trace, bool fuses);

void drop_dead_work(Trace& trace);
/// Has a kernel write straight to where its output was going to be copied.
void drop_copies(Dataflow& flow);

/// On a GPU: a convolution over patches becomes a matrix product, and the others' copies of filters become steps.
void lower_convolutions(Trace& trace);
/// Has one launch make the copies of filters' gradients that `lower_convolutions` added.
void batch_filter_copies(Dataflow& flow);
/// Has a weight's update write the copy that the next replay would make of it. See carried_copies.h.
void carry_copies(Dataflow& flow);

/// Matrix products with activations. Bias gradients with the kernel that makes their terms, or else with a product.
void fuse_products(Dataflow& flow);
/// LayerNorm with residuals, and BatchNorm with activations, pooling and residuals.
void fuse_norms(Dataflow& flow);
/// Max pooling before ReLU rather than after it, which leaves ReLU a fraction of the elements.
void pool_before_relu(Dataflow& flow);
void fuse_maps(Dataflow& flow);

}  // namespace tessera::detail::graphs
