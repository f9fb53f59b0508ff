#pragma once

#include <vector>

#include "autograd/tensor.h"
#include "nn/onnx/trace.h"

namespace tessera::detail::onnx {

/// Returns a graph that takes any size in dimension 0 of its inputs, or throws Refusal.
///
/// The graphs of three batch sizes must be equal but for their literals. A literal that differs must be linear in the
/// batch size: two sizes give the line, and the third checks it. Those sizes share no factor above 2 with the model's
/// own, so no two dimensions are equal by chance. That does happen at the sizes 1, 2 and the examples', so there only
/// the operations, their attributes and the outputs' shapes are compared.
Graph graph_for_any_batch(Tracer& tracer, const std::vector<Tensor>& examples);

/// Returns a graph that takes only the examples' shapes. Two calls must give the same one.
Graph graph_for_fixed_shapes(Tracer& tracer, const std::vector<Tensor>& examples);

}  // namespace tessera::detail::onnx
