#pragma once

#include "nn/module_base.h"
#include "optim/optimizer.h"

namespace tessera::detail {

/// The memory now held by weights, masters, gradients and optimizer state.
int64_t state_bytes(const nn::ModuleBase& model, const optim::Optimizer& optimizer);

}  // namespace tessera::detail
