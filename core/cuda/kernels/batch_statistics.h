#pragma once

#include "core/dispatch/launch.h"
#include "core/ops/ops.h"

namespace tessera::detail::cuda {

/// Fills the mean and rstd of an op::BatchNorm in training, and moves its running statistics.
void find_batch_statistics(const op::BatchNorm& args, const Launch& work);

}  // namespace tessera::detail::cuda
