#pragma once

#include <filesystem>

#include "autograd/serialize.h"
#include "nn/onnx/graph.h"

namespace tessera::detail::onnx {

/// Writes a ModelProto. The large weights go to `path` + ".data" if `external_data` is set, or if the file would pass
/// protobuf's limit of 2 GiB. Each file is replaced atomically.
void write_model(const Graph& graph, const Metadata& metadata, const std::filesystem::path& path, bool external_data);

}  // namespace tessera::detail::onnx
