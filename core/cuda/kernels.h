#pragma once

#include "core/launch.h"

namespace tessera::detail::cuda {

// One overload per operation; core/ops.h has the contracts.
#define TESSERA_DECLARE_KERNEL(Name) void run(const op::Name& attributes, const Launch& work);
TESSERA_KERNEL_OPS(TESSERA_DECLARE_KERNEL)
#undef TESSERA_DECLARE_KERNEL

}  // namespace tessera::detail::cuda
