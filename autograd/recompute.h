#pragma once

#include <functional>
#include <vector>

#include "tensor.h"

namespace tessera {

/// Runs `function` without keeping its activations, and runs it again when backward needs them. Results and gradients
/// are bit-equal to a plain call: the second run has the same autocast mode and random numbers, and its edits of
/// tensors are undone. `function` is kept until then, so it must capture by value or refer to things that outlive
/// backward.
std::vector<Tensor> recompute(TensorFunction function, const std::vector<Tensor>& inputs);
Tensor recompute(std::function<Tensor(const Tensor&)> function, const Tensor& input);

/// True during the second run, when code with side effects should skip them.
bool is_recomputing();

}  // namespace tessera
