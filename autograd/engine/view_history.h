#pragma once

#include "autograd/engine/tensor_impl.h"

// Keeps the histories of tensors that share memory right when one of them is edited in place.
namespace tessera::detail {

inline bool is_stale_view(const TensorImpl& impl) { return impl.base != nullptr && impl.edits != impl.base->edits; }

/// Makes a view's history "these elements of the base as it is now".
void derive_history_from_base(TensorImpl& view);

/// Records that `target` now holds the values of `result`, which has its shape and dtype.
void rewrite_history(const Tensor& target, const Tensor& result);

}  // namespace tessera::detail
