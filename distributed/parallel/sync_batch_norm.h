#pragma once

#include "distributed/parallel/parallel_state.h"

namespace tessera::detail {

/// Makes every BatchNorm of the model normalise by the samples of all the data ranks, weighted by their counts.
void synchronize_batch_norms(ParallelState& state);

}  // namespace tessera::detail
