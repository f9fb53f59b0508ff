#pragma once

#include "core/dispatch/launch.h"

namespace tessera::detail::cpu {

// One overload per operation; core/ops/ops.h has the contracts.
#define TESSERA_DECLARE_KERNEL(Name) void run(const op::Name& attributes, const Launch& work);
TESSERA_KERNEL_OPS(TESSERA_DECLARE_KERNEL)
#undef TESSERA_DECLARE_KERNEL

// These return false, having written nothing, to leave a case to the composed form. Products with epilogues always run
// so.
bool try_run(const op::AddLayerNorm& attributes, const Launch& work);
bool try_run(const op::LayerNormGradAdd& attributes, const Launch& work);
bool try_run(const op::BatchNormTail& attributes, const Launch& work);
bool try_run(const op::BatchNormTailGrad& attributes, const Launch& work);

}  // namespace tessera::detail::cpu
