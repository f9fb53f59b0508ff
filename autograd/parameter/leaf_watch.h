#pragma once

#include "autograd/engine/tensor_impl.h"

namespace tessera::detail {

/// One buffer for a leaf's gradient, so that recorded steps and the eager code between them agree on where it is. The
/// recordings keep it alive.
struct GradientHome {
  Array buffer;
  /// `grad()` has handed the gradient out during this recording, so another one must not overwrite it.
  bool is_exposed = false;
};

/// Tells the step that is being recorded about a leaf's state: its gradient, master, hooks and owner.
void watch_leaf(const std::shared_ptr<TensorImpl>& leaf);

/// Where a leaf's next gradient belongs; undefined if that may be anywhere.
Array home_of_gradient(const TensorImpl& impl);
void note_exposed_gradient(const LeafState& leaf);

}  // namespace tessera::detail
