#pragma once

#include "core/dispatch/kernel_table.h"
#include "core/dispatch/launch.h"
#include "core/ops/ops.h"

namespace tessera::detail::cpu {

// One overload per operation; core/ops/ops.h has the contracts.
#define TESSERA_DECLARE_KERNEL(Name) void run(const op::Name& args, const Launch& work);
TESSERA_KERNEL_OPS(TESSERA_DECLARE_KERNEL)
#undef TESSERA_DECLARE_KERNEL

/// The kernels above, and those that a FusedKernel has added.
KernelTable& kernels();

}  // namespace tessera::detail::cpu
