#pragma once

#include "core/ops/map.h"
#include "nn/onnx/memory.h"

namespace tessera::detail::onnx {

/// Adds the nodes for an elementwise launch. Returns false if ONNX cannot express its function.
bool lower_map(Memory& memory, const op::Map& map);

}  // namespace tessera::detail::onnx
