#pragma once

#include <vector>

#include "autograd/engine/tensor_impl.h"

namespace tessera::detail {

/// Gives each module's gradients a scale. The engine converts between scales along the graph's edges.
class GradientScaling {
 public:
  enum class Kind : uint8_t {
    given,
    measured,   ///< Fitted to all that is observed at it, so other operations may share it.
    following,  ///< The same, but its operations take the scale of their latest input, unless that is a given one.
  };

  virtual ~GradientScaling() = default;

  /// The gradients will be averaged over this many ranks, so each rank's are that many times its part of the whole.
  /// Dividing the scales by as much inside the pass gives 16-bit gradients the values, and so the overflows, that one
  /// rank has.
  virtual void share_among(int ranks) = 0;

  virtual Kind kind_of(const Scope* scope) const = 0;
  /// An f64 scalar that will not change, the same one for equal scopes; undefined for 1. Null is outside any module.
  virtual Array scale_of(const Scope* scope, Device device) = 0;
  /// The same before its division among ranks. Leaves and hooks get their gradients at this scale.
  virtual Array full_scale_of(const Scope* scope, Device device) = 0;
  /// Sees each gradient at the scope's scale. One that `changes_scale` is seen on both sides of its edge.
  virtual void observe(const Scope* scope, const Array& grad, bool changes_scale) = 0;
};

struct BackwardOptions {
  bool retain_graph = false;
  GradientScaling* scaling = nullptr;
  Array seed_scale{};  ///< The scale that the given gradients already carry.
};

/// Runs backward on the calling thread. A gradient may be undefined for a root with one element.
void run_backward(const std::vector<Tensor>& roots, const std::vector<Tensor>& grads,
                  const BackwardOptions& options = {});

/// During a backward pass: the scale of the gradients that it gives to a leaf.
Array scale_in_this_pass(const TensorImpl& leaf);
/// During a backward pass: its scales, or null.
GradientScaling* scaling_of_this_pass();

}  // namespace tessera::detail
