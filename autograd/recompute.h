#pragma once

#include <functional>
#include <vector>

#include "tensor.h"

namespace tessera {

/// Activation checkpointing: runs `function` without keeping its activations, and runs it again when backward needs
/// them. Results and gradients are bit-identical to a plain call. The second run has the same autocast mode and random
/// numbers, and its in-place changes are undone. `function` is kept until then, so it must capture by value or refer to
/// objects that outlive backward.
std::vector<Tensor> recompute(TensorFunction function, const std::vector<Tensor>& inputs);
Tensor recompute(std::function<Tensor(const Tensor&)> function, const Tensor& input);

/// Returns true during the second run, so that code can skip its side effects.
bool is_recomputing();

}  // namespace tessera
