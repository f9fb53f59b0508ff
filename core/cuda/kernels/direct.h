#pragma once

#include "core/dispatch/launch.h"
#include "core/ops/ops.h"

namespace tessera::detail::cuda {

// Kernels of our own for operations that cuDNN has too. They cover every case of core/ops/ops.h, so they serve wherever
// cuDNN is not chosen or has no engine.
void run_direct(const op::Conv2d& args, const Launch& work);
void run_direct(const op::Conv2dInputGrad& args, const Launch& work);
void run_direct(const op::Conv2dWeightGrad& args, const Launch& work);
void run_direct(const op::Pool2d& args, const Launch& work);
void run_direct(const op::Pool2dGrad& args, const Launch& work);
void run_direct(const op::BatchNorm& args, const Launch& work);
void run_direct(const op::BatchNormGrad& args, const Launch& work);

// What `run_direct` tries first. They return false, having done nothing, for a case that is not theirs.
bool try_few_channels(const op::Conv2d& args, const Launch& work);
bool try_few_channels(const op::Conv2dInputGrad& args, const Launch& work);

}  // namespace tessera::detail::cuda
