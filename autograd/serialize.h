#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "tensor.h"

namespace tessera {

using StateDict = std::map<std::string, Tensor>;
using Metadata = std::map<std::string, std::string>;

/// Writes tensors in row-major order, as PyTorch does. The file is replaced atomically, so a failed save loses nothing.
void save_safetensors(const StateDict& tensors, const std::filesystem::path& path, const Metadata& metadata = {});

/// Loads a file, a shard index, or a folder that holds either. Throws InputError for a missing or malformed file.
StateDict load_safetensors(const std::filesystem::path& path, Device device = {});
Metadata load_safetensors_metadata(const std::filesystem::path& path);

}  // namespace tessera
