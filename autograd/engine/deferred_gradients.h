#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <unordered_map>
#include <utility>

#include "core/array/array.h"

namespace tessera::detail {

class BackwardPass;
struct TensorImpl;

/// Backward passes that have computed the gradients of their activations, and have yet to give their leaves anything.
/// A zero-bubble pipeline sends the former to the previous stage at once, and completes the latter when it is idle.
///
/// Until a pass is completed no sink changes, and neither leaves' hooks, reductions nor backward callbacks run. The
/// scaler must not be updated in between. Destroying the queue drops the gradients that it holds.
///
/// Some operations cannot put off a weight's gradient, and their result waits here. Large results for one leaf are
/// summed while they wait, so that many passes hold one copy. That changes only the order of the additions.
class DeferredGradients {
 public:
  struct Contribution {
    Array grad;
    Array scale;
  };

  size_t size() const { return passes_.size(); }
  /// Completes the oldest pass, of which there must be one.
  void complete_oldest();

  void push(std::shared_ptr<BackwardPass> pass) { passes_.push_back(std::move(pass)); }
  /// Takes a pass's contribution to a leaf. Returns null if it has joined one that is waiting. Otherwise the pass must
  /// keep the result until it gives that to the leaf.
  std::shared_ptr<Contribution> hold(const TensorImpl& leaf, Contribution contribution);
  /// The waiting sum for a leaf, if a contribution at `scale` may be added to it in place. Otherwise it is undefined.
  Array sum_to_add_to(const TensorImpl& leaf, const Array& scale) const;
  /// The memory of the waiting sums, which does not grow with the number of passes.
  size_t summed_bytes() const;

 private:
  std::deque<std::shared_ptr<BackwardPass>> passes_;
  std::unordered_map<const TensorImpl*, std::weak_ptr<Contribution>> sums_;
};

}  // namespace tessera::detail
