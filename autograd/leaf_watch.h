#pragma once

#include "autograd/tensor_impl.h"

namespace tessera::detail {

/// Tells the step that is being recorded about a leaf's state: its gradient, master, hooks and owner.
void watch_leaf(const std::shared_ptr<TensorImpl>& leaf);

}  // namespace tessera::detail
