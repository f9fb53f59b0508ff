#include "autograd/serialize.h"

#include "autograd/parameter/shard.h"
#include "core/array/array_ops.h"
#include "core/io/safetensors.h"
#include "core/io/weight_files.h"

namespace tessera {

using namespace detail;

void save_safetensors(const StateDict& tensors, const std::filesystem::path& path, const Metadata& metadata) {
  SafetensorsFile file{.metadata = metadata};
  for (const auto& [name, tensor] : tensors) {
    file.arrays.emplace_back(name, expose_values(tensor, "save_safetensors: '" + name + "'"));
  }
  write_safetensors(path, file);
}

StateDict load_safetensors(const std::filesystem::path& path, Device device) {
  WeightFiles files(path);
  StateDict tensors;
  for (const std::string& name : files.names()) tensors[name] = wrap(to_device(files.file_of(name).read(name), device));
  return tensors;
}

Metadata load_safetensors_metadata(const std::filesystem::path& path) { return WeightFiles(path).metadata(); }

}  // namespace tessera
