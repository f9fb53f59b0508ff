#pragma once

#include <string>

#include "tools/cli/options/settings.h"

namespace tessera::cli::vision {

/// Writes `--weights` to `--out` as a graph from normalised images to logits. Returns lines that describe its input.
std::string export_onnx(Settings settings);

}  // namespace tessera::cli::vision
