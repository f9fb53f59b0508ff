#pragma once

#include "core/ops/operation.h"
#include "nn/onnx/memory.h"

namespace tessera::detail::onnx {

/// Adds the nodes for one launch, and notes its results in `memory`. Returns false if it has no ONNX form.
bool lower(Memory& memory, const Op& op);

}  // namespace tessera::detail::onnx
