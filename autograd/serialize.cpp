#include "autograd/serialize.h"

#include <utility>

#include "autograd/tensor_impl.h"
#include "core/array_ops.h"
#include "core/safetensors.h"

namespace tessera {

using namespace detail;

void save_safetensors(const StateDict& tensors, const std::filesystem::path& path, const Metadata& metadata) {
  SafetensorsFile file{.metadata = metadata};
  for (const auto& [name, tensor] : tensors) {
    file.arrays.emplace_back(name, array_of(tensor, "save_safetensors: '" + name + "'"));
  }
  write_safetensors(path, file);
}

StateDict load_safetensors(const std::filesystem::path& path, Device device) {
  StateDict tensors;
  for (auto& [name, array] : read_safetensors(path).arrays)
    tensors[name] = wrap(to_device(std::exchange(array, {}), device));
  return tensors;
}

Metadata load_safetensors_metadata(const std::filesystem::path& path) { return SafetensorsReader(path).metadata(); }

}  // namespace tessera
