#pragma once

#include <string>

#include "core/cpu/gemm.h"
#include "core/launch.h"

// The f32 kernels that oneDNN provides. Each returns false, having done nothing, if oneDNN is absent or switched off,
// or has no optimised kernel for the case.
namespace tessera::detail::cpu::onednn {

std::string describe();

bool try_run(const Products<float>& products);
bool try_run(const op::Conv2d& conv, const Launch& work);
bool try_run(const op::Conv2dInputGrad& conv, const Launch& work);
bool try_run(const op::Conv2dWeightGrad& conv, const Launch& work);

}  // namespace tessera::detail::cpu::onednn
